// The inspector pane. It shows the result or pass that the URL selects, or else the overview.

const INITIAL_INSPECTOR_ROW_COUNT = 30;

const createHeading = (text) => createElement("h3", {}, text);
const createRowList = (items, renderItem) =>
  createElement("div.items", {}, createPagedList(items, renderItem, INITIAL_INSPECTOR_ROW_COUNT));

function createPaneHeader(...children) {
  const widenButton = createElement("button.widen", { onclick: toggleInspectorWidth, "aria-pressed": isInspectorWide() }, "Widen");
  const closeButton = createElement("button", { onclick: closeInspector, title: "Esc" }, "Close");
  return createElement("div.pane-header", {}, createElement("div.row", {}, ...children), widenButton, closeButton);
}

function createBreadcrumbs(pass) {
  const links = getAncestorChain(pass).map((ancestor) => createElement("a", { href: urlState.formatHash(ancestor) }, ancestor.name));
  return createElement("span", {}, links.flatMap((link) => [" › ", link]).slice(1));
}

function renderResultBody(result) {
  return result.fragmentIndexes.map((index) => createElement(`div.stacked.${result.level}`, {}, parseFragment(index)));
}

function renderResultPane(result) {
  const { rule, level, pass, tags } = result;
  const details = [
    ...renderResultBody(result),
    ...(rule.help === undefined ? [] : [createHeading("About this rule"), parseFragment(rule.help)]),
    createOtherPropertiesSection([...getOtherProperties(result), ...rule.otherProperties]),
  ];
  const snapshotRenderers = pass ? getSnapshotRenderers(pass, [result]) : {};
  return [
    createPaneHeader(
      createBadge(level, result.kind ?? (level === "none" ? "info" : level)),
      createElement("span.mono", {}, `${rule.id} ${rule.name}`),
      createNeutralBadges(result.states),
    ),
    createElement("h2", {}, result.headline === undefined ? result.message : parseFragment(result.headline)),
    createFieldList([
      ["Pass", pass ? createBreadcrumbs(pass) : formatPassPath(result.passPath)],
      ["Node", result.node],
      ["Tool", getToolLabel(rule)],
      ["Run", result.process.label && result.process.name],
      ["Security severity", rule.securitySeverity],
      ["Occurrences", result.occurrenceCount && formatNumber(result.occurrenceCount)],
      ["Tags", tags?.join(", ")],
    ]),
    Object.keys(snapshotRenderers).length ? createTabs({ Details: () => details, ...snapshotRenderers }) : details,
  ];
}

function renderPassDetails(pass) {
  const passResult = results[pass.result]; // It has the pass's sections and diff.
  const otherResults = pass.results.filter((result) => result !== passResult);
  const counters = Object.entries(pass.counters ?? {});
  const sections = [
    otherResults.length && [createHeading("Diagnostics"), createRowList(otherResults, createResultRow)],
    passResult && [passResult.level !== "none" && createRowList([passResult], createResultRow), ...renderResultBody(passResult)],
    counters.length && [createHeading("Counters"), createFieldList(counters)],
    pass.children.length && [createHeading("Nested passes"), createRowList(pass.children, createPassRow)],
    passResult && [createOtherPropertiesSection(getOtherProperties(passResult))],
  ].filter(Boolean);
  const emptyMessage = pass.skipped ? "This pass was skipped, so it did not run." : "This pass logged nothing.";
  return sections.length ? sections.flat() : createElement("p.muted", {}, emptyMessage);
}

function renderPassPane(pass) {
  function zoomToPass() {
    if (isInspectorOverlay()) closeInspector();
    flameChart.zoomToPass(pass);
  }
  const zoomButton = createElement("button.align-end", { onclick: zoomToPass }, "Zoom to pass");
  return [
    createPaneHeader(createBadge("none", "pass"), createPassBadges(pass)),
    createElement("div.row", {}, createElement("h2", {}, pass.name), zoomButton),
    createFieldList([
      ["Parent", pass.parent && createBreadcrumbs(pass.parent)],
      ["Source", pass.location],
      ["Time", !pass.skipped && formatPassTime(pass)],
      ["Self time", pass.selfTime !== undefined && formatPassTime(pass, pass.selfTime)],
      ["Instrumentation overhead", pass.overhead && formatDuration(pass.overhead)],
      ["Thread", lanes.length > 1 && lanes[pass.lane].name],
      ["IR", pass.changed === false && "unchanged"],
    ]),
    createTabs({ Details: () => renderPassDetails(pass), ...getSnapshotRenderers(pass, pass.results) }),
  ];
}

/** Return whether the inspector covers the page, as it does on a narrow screen. */
const isInspectorOverlay = () => getComputedStyle(getById("inspector")).position === "fixed";

let savedFocus = null; // the link and the scroll positions to restore when the inspector closes

/** Save `link` and the scroll positions for `restoreFocus`, unless `link` is in the selection pane. */
function saveFocus(link) {
  if (getById("selection").contains(link)) return;
  const overviewTop = getById("overview").hidden ? savedFocus?.overviewTop : getById("inspector").scrollTop;
  savedFocus = { link, container: link.closest("#flame, #lists"), pageTop: scrollY, overviewTop };
}

function restoreFocus(wasOverlay) {
  const { link, container, pageTop, overviewTop = 0 } = savedFocus;
  getById("inspector").scrollTop = overviewTop;
  if (wasOverlay) scrollTo(0, pageTop);
  // The chart and the list replace their links when they render again.
  const currentLink = link.isConnected ? link : urlState.findLinks(findTarget(link.hash), container)[0];
  currentLink?.focus({ preventScroll: true });
  savedFocus = null;
}

function closeInspector() {
  urlState.setTarget(null);
  renderSelection();
}

/** Update the inspector, the chart, the current links and the focus for `urlState.target`. */
function renderSelection() {
  const { target } = urlState;
  const content = target ? (isPass(target) ? renderPassPane : renderResultPane)(target) : [];
  const [inspector, pane] = [getById("inspector"), getById("selection")];
  const wasOverlay = isInspectorOverlay();

  pane.replaceChildren(...content.flat().filter(Boolean));
  pane.hidden = !target;
  getById("overview").hidden = Boolean(target);
  inspector.classList.toggle("open", Boolean(target));
  inspector.scrollTop = 0;
  updateInertState();
  scrollToSpans(pane);

  const pass = isPass(target) ? target : target?.pass;
  if (pass) flameChart.revealPass(pass);
  for (const link of document.querySelectorAll("[aria-current]")) link.removeAttribute("aria-current");
  if (target) {
    for (const link of urlState.findLinks(target)) link.setAttribute("aria-current", "true");
    pane.focus({ preventScroll: true });
  } else if (savedFocus) {
    restoreFocus(wasOverlay);
  }
}

/** Make the rest of the page inert while the inspector covers it, so that the keyboard skips it. */
function updateInertState() {
  for (const element of document.querySelectorAll("main, .page-header")) element.inert = isInspectorOverlay();
}

const INSPECTOR_WIDTHS = { min: 25, default: 40, max: 70 }; // percent of the window
let inspectorWidth = INSPECTOR_WIDTHS.default;

const isInspectorWide = () => inspectorWidth > (INSPECTOR_WIDTHS.default + INSPECTOR_WIDTHS.max) / 2;
const toggleInspectorWidth = () => resizeInspector(isInspectorWide() ? INSPECTOR_WIDTHS.default : INSPECTOR_WIDTHS.max);

function resizeInspector(width) {
  inspectorWidth = clampValue(width, INSPECTOR_WIDTHS.min, INSPECTOR_WIDTHS.max);
  document.documentElement.style.setProperty("--inspector-width", `${inspectorWidth}%`);
  getById("divider").ariaValueNow = Math.round(inspectorWidth);
  document.querySelector(".widen")?.setAttribute("aria-pressed", isInspectorWide());
}

function addDividerListeners(divider) {
  divider.addEventListener("pointerdown", (event) => {
    event.preventDefault();
    divider.setPointerCapture(event.pointerId);
  });
  divider.addEventListener("pointermove", ({ pointerId, clientX }) => {
    if (divider.hasPointerCapture(pointerId)) resizeInspector(100 - (100 * clientX) / document.body.clientWidth);
  });
  divider.addEventListener("keydown", ({ key }) => {
    const increment = { ArrowLeft: 5, ArrowRight: -5 }[key];
    if (increment) resizeInspector(inspectorWidth + increment);
  });
}
