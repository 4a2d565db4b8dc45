// Reusable UI components. They insert a log's text as text nodes, never as markup.

const PAGE_SIZE = 200;
const INITIAL_PROPERTY_COUNT = 100;
const MAX_LOCATION_LENGTH = 160; // characters
const GUTTER_WIDTH = 64; // pixels that line numbers cover
const getById = (id) => document.getElementById(id);

/** Create an element from a `selector` of the form "tag.class.class". Attributes that start with "on" are listeners. */
function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Parse the fragment at `index`, which Python has escaped. No other function parses HTML. */
function parseFragment(index) {
  const template = document.createElement("template");
  template.innerHTML = fragments[index];
  return template.content;
}

/** Create a link that opens `target`, which is a result or a pass. */
function createLink(target, selector, ...children) {
  const link = createElement(selector, { href: urlState.formatHash(target) }, ...children);
  if (urlState.target === target) link.setAttribute("aria-current", "true");
  return link;
}

/**
 * Create a list that renders `initialCount` items, and more on request, so that a large log loads quickly.
 * Its `revealItem(item)` returns the element of an item. An item beyond the rendered pages goes below the button.
 */
function createPagedList(items, renderItem, initialCount = PAGE_SIZE) {
  const moreButton = createElement("button.show-more", { onclick: showNextPage });
  const list = createElement("div", {}, moreButton);
  const elements = new Map(); // by index
  let nextIndex = 0;
  const getElement = (index) => elements.get(index) ?? elements.set(index, renderItem(items[index], index)).get(index);

  function updateMoreButton() {
    moreButton.textContent = `Show more (${formatNumber(items.length - elements.size)} remaining)`;
    if (elements.size === items.length) moreButton.remove();
  }

  function appendItems(count) {
    const end = Math.min(nextIndex + count, items.length);
    for (; nextIndex < end; nextIndex++) moreButton.before(getElement(nextIndex));
    updateMoreButton();
  }

  function showNextPage() {
    const firstElement = getElement(nextIndex);
    appendItems(PAGE_SIZE);
    (firstElement.querySelector("a, summary") ?? firstElement).focus();
  }

  list.revealItem = (item) => {
    const index = items.indexOf(item);
    if (!elements.has(index)) {
      const followingIndex = Math.min(...[...elements.keys()].filter((renderedIndex) => renderedIndex > index));
      list.insertBefore(getElement(index), elements.get(followingIndex) ?? null);
      updateMoreButton();
    }
    return elements.get(index);
  };
  appendItems(initialCount);
  return list;
}

/** Create tabs. `renderers` maps each title to a function that renders its panel when it is first selected. */
function createTabs(renderers) {
  const entries = Object.entries(renderers).map(([title, renderPanel], index) => ({
    renderPanel,
    tab: createElement("button", { role: "tab", onclick: () => selectTab(index) }, title),
    panel: createElement("div", { role: "tabpanel", "aria-label": title }),
  }));
  function selectTab(selectedIndex) {
    entries.forEach(({ tab, panel }, index) => {
      tab.setAttribute("aria-selected", index === selectedIndex);
      tab.tabIndex = index === selectedIndex ? 0 : -1;
      panel.hidden = index !== selectedIndex;
    });
    const { panel, renderPanel } = entries[selectedIndex];
    if (!panel.firstChild) panel.append(...[renderPanel()].flat().filter(Boolean));
  }
  function handleKey(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction) return;
    const index = entries.findIndex(({ tab }) => tab === event.target);
    const { tab } = entries.at((index + direction) % entries.length);
    tab.focus();
    tab.click();
  }
  selectTab(0);
  const tabList = createElement("div.tabs", { role: "tablist", onkeydown: handleKey }, entries.map(({ tab }) => tab));
  return createElement("div", {}, tabList, entries.map(({ panel }) => panel));
}

/** Create a description list of those `[name, value]` pairs in `fields` that have a value. */
function createFieldList(fields) {
  const rows = fields.filter(([, value]) => value);
  const cells = rows.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return createElement("dl.fields", {}, cells);
}

/** Create the "Other properties" section from `[path, value]` pairs. Return null if there are none. */
function createOtherPropertiesSection(properties) {
  if (!properties.length) return null;
  const renderProperty = ([path, value]) =>
    createElement("dl.mono", {}, createElement("dt.muted", {}, path), createElement("dd.multiline", {}, value));
  const countBadge = createBadge("none", formatNumber(properties.length));
  const summary = createElement("summary", {}, "Other properties ", countBadge);
  const list = createPagedList(properties, renderProperty, INITIAL_PROPERTY_COUNT);
  return createElement("details.collapsible.other-properties", {}, summary, list);
}

const createBadge = (statusClass, text) => createElement(`span.badge.${statusClass}`, {}, text);
const createNeutralBadges = (labels = []) => labels.filter(Boolean).map((label) => createBadge("none", label));

function createPassBadges(pass) {
  return [
    pass.status !== "ok" && createBadge(pass.status, pass.status),
    pass.skipped && createBadge("skipped", "skipped"),
    pass.errorCount && createBadge("error", formatCount(pass.errorCount, "error")),
    pass.warningCount && createBadge("warning", formatCount(pass.warningCount, "warning")),
    pass.changed && createBadge("changed", "changed IR"),
  ];
}

/** Scroll each excerpt in `container` that has carets to its span, because such an excerpt cannot wrap. */
function scrollToSpans(container) {
  const getRightEdge = (element) => element.offsetLeft + element.offsetWidth;
  for (const excerpt of container.querySelectorAll("pre.aligned")) {
    const firstMark = excerpt.querySelector("mark, .line .added, .primary, .secondary");
    const rightEdges = [firstMark, ...excerpt.querySelectorAll(".primary")].map(getRightEdge);
    const rightEdge = Math.max(...rightEdges) + GUTTER_WIDTH / 4;
    excerpt.scrollLeft = Math.min(rightEdge - excerpt.clientWidth, firstMark.offsetLeft - GUTTER_WIDTH);
  }
}

/** Create a label for the location `text`. A long one is truncated in the middle, and the line number never wraps. */
function createLocationLabel(selector, text) {
  const halfLength = MAX_LOCATION_LENGTH / 2;
  const visibleText = text.length > MAX_LOCATION_LENGTH ? `${text.slice(0, halfLength)}…${text.slice(-halfLength)}` : text;
  const [, prefix, position] = visibleText.match(/^(.*?)(.(?::\d+){1,2})?$/su);
  return createElement(`${selector}.mono`, { title: text }, prefix, position && createElement("span.nowrap", {}, position));
}

function createPassRow(pass) {
  const isProcessRoot = pass.process !== pass.parent?.process;
  return createLink(
    pass,
    "a.item.pass",
    createElement("span.name", {}, pass.name),
    pass.location && createLocationLabel("span", pass.location),
    isProcessRoot && pass.process.label && createElement("span.muted", {}, pass.process.label),
    createPassBadges(pass),
    !pass.skipped && createElement("span.time.align-end", {}, formatPassTime(pass)),
  );
}

/** Return the process, the pass path and the source location of `result`, as one line. */
function formatResultLocation(result) {
  return [result.process.label, formatPassPath(result.passPath), result.location].filter(Boolean).join(" · ");
}

function createResultRow(result) {
  const { level, kind, states = [], occurrenceCount } = result;
  const message = createElement("div.truncated", {}, result.message);
  return createLink(
    result,
    "a.item.result",
    createElement(`span.dot.${level}`, { role: "img", "aria-label": level }),
    createElement("div", {}, message, createLocationLabel("div", formatResultLocation(result))),
    createNeutralBadges([kind, ...states, occurrenceCount && `×${formatNumber(occurrenceCount)}`]),
  );
}
