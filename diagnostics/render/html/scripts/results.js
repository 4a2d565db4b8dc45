// The list of results, grouped by rule, with its search box and filters. The URL stores the filters.

const OPEN_GROUP_COUNT = 12;
const INITIAL_ROW_COUNT = 8;
const MAX_PASS_FILTER_DEPTH = 32;

/** Return the states of this log's inactive results, as a label such as "Suppressed". */
function formatInactiveStates() {
  const inactiveResults = results.filter((result) => result.inactive);
  const isAbsent = (result) => result.states?.includes("absent");
  if (inactiveResults.every(isAbsent)) return "Absent";
  return inactiveResults.some(isAbsent) ? "Suppressed or absent" : "Suppressed";
}

const LEVEL_FILTER_LABELS = { error: "Errors", warning: "Warnings", note: "Notes", none: "Info", inactive: formatInactiveStates() };
const getLevelFilter = (result) => (result.inactive ? "inactive" : result.level);

/** Return the sorted paths of the passes that contain a result, at any depth. */
function listPassPathsWithResults() {
  const listPrefixes = (path) => path.slice(0, MAX_PASS_FILTER_DEPTH).map((_, index) => path.slice(0, index + 1));
  const distinctPaths = new Map(passPaths.flatMap(listPrefixes).map((path) => [JSON.stringify(path), path]));
  return [...distinctPaths.values()].sort((a, b) => formatPassPath(a).localeCompare(formatPassPath(b)));
}

const hasSeveralTools = rules.some((rule) => rule.tool !== rules[0].tool);
/** Return the tool of `rule`, or false if all the rules have the same tool. */
const getToolLabel = (rule) => hasSeveralTools && rule.tool;

/** Create the collapsible group of one rule. Its `revealResult(result)` expands it and returns that row. */
function createRuleGroup([rule, ruleResults], groupIndex) {
  const summary = createElement(
    "summary",
    {},
    createElement("strong", {}, formatRule(rule)),
    createNeutralBadges([getToolLabel(rule), formatSeverity(rule)]),
    createElement("span.truncated.muted", {}, rule.summary),
    createElement(`span.badge.align-end.${ruleResults[0].level}`, {}, formatNumber(ruleResults.length)),
  );
  let rowList;
  const renderRows = () => (rowList ??= group.appendChild(createPagedList(ruleResults, createResultRow, INITIAL_ROW_COUNT)));
  const group = createElement("details.group", { ontoggle: renderRows }, summary);
  group.open = groupIndex < OPEN_GROUP_COUNT;
  if (group.open) renderRows();
  group.revealResult = (result) => {
    group.open = true;
    return renderRows().revealItem(result);
  };
  return group;
}

/** A menu that filters the results by one of `options`. */
class FilterMenu {
  /**
   * `formatValue(option)` is the value that the URL stores, and `formatOption(option)` is the text in the menu.
   * `isMatch(result, option)` returns whether the filter accepts a result.
   */
  constructor({ label, defaultText, options, formatValue, formatOption = formatValue, isMatch }) {
    this.key = label.toLowerCase();
    this.isMatch = isMatch;
    this.optionsByValue = new Map();
    this.select = createElement("select", { "aria-label": label, autocomplete: "off" }, new Option(defaultText, ""));
    const valueCounts = new Map();
    for (const option of options) {
      const value = formatValue(option);
      valueCounts.set(value, (valueCounts.get(value) ?? 0) + 1);
      const suffix = valueCounts.get(value) > 1 ? ` [${valueCounts.get(value)}]` : "";
      this.optionsByValue.set(value + suffix, option);
      this.select.append(new Option(formatOption(option) + suffix, value + suffix));
    }
    this.select.hidden = !options.length;
  }

  /** Select the option that the URL names, and return a list of its predicate. An unknown value gives an empty list. */
  readPredicates() {
    const value = urlState.filters.get(this.key);
    const option = this.optionsByValue.get(value);
    this.select.value = option ? value : "";
    return option ? [(result) => this.isMatch(result, option)] : [];
  }
}

function createFilterMenus() {
  const formatTool = (rule) => (getToolLabel(rule) ? ` (${rule.tool})` : "");
  const formatRuleId = (rule) => (rule.id || "No rule") + formatTool(rule);
  const { compare } = new Intl.Collator("en", { numeric: true });
  return [
    new FilterMenu({
      label: "Rule",
      defaultText: "All rules",
      options: rules.toSorted((a, b) => compare(formatRuleId(a), formatRuleId(b))),
      formatValue: formatRuleId,
      formatOption: (rule) => formatRule(rule) + formatTool(rule),
      isMatch: (result, rule) => result.rule === rule,
    }),
    new FilterMenu({
      label: "Pass",
      defaultText: "All passes",
      options: listPassPathsWithResults(),
      formatValue: formatPassPath,
      isMatch: (result, path) => path.every((name, index) => result.passPath[index] === name),
    }),
    new FilterMenu({
      label: "Run",
      defaultText: "All runs",
      options: processes.filter((process) => process.label),
      formatValue: (process) => process.label,
      isMatch: (result, process) => result.process === process,
    }),
  ];
}

class ResultList {
  constructor() {
    // The first failure comes first, then crashes, because they usually cause the errors of other processes.
    const sortedResults = [
      ...results.filter((result) => result.isFirstFailure),
      ...results.filter((result) => !result.isFirstFailure && result.isCrash),
      ...results.filter((result) => !result.isFirstFailure && !result.isCrash),
    ];
    this.resultsByLevel = Map.groupBy(sortedResults, getLevelFilter);
    this.levels = Object.keys(LEVEL_FILTER_LABELS).filter((level) => this.resultsByLevel.has(level));
    this.defaultHiddenLevel = this.levels.length > 1 && this.resultsByLevel.has("inactive") ? "inactive" : "";
    this.container = createElement("div", { id: "results" });
    this.countLabel = createElement("span.muted.align-end", { role: "status" });
    this.searchBox = createElement("input", {
      id: "search",
      type: "search",
      autocomplete: "off",
      placeholder: "Search diagnostics  ( / )",
      "aria-label": "Search diagnostics",
      oninput: () => this.setFilter("search", this.searchBox.value || null),
    });
    this.menus = createFilterMenus();
    for (const { key, select } of this.menus) {
      select.addEventListener("change", () => this.setFilter(key, select.value || null));
    }
    this.levelButtons = this.levels.map((level) => createElement(`button.${level}`, { onclick: () => this.toggleLevel(level) }));
    const levelRow = createElement("div.row.levels", {}, this.levelButtons, this.countLabel);
    const selects = this.menus.map(({ select }) => select);
    const filterBar = createElement("div.row.filters", { role: "search" }, this.searchBox, selects, levelRow);
    this.elements = results.length ? [filterBar, this.container] : createElement("p.empty", {}, "This log has no diagnostics.");
  }

  get hiddenLevels() {
    return new Set((urlState.filters.get("hide") ?? this.defaultHiddenLevel).split(","));
  }

  setHiddenLevels(hiddenLevels) {
    const value = this.levels.filter((level) => hiddenLevels.has(level)).join();
    this.setFilter("hide", value === this.defaultHiddenLevel ? null : value);
  }

  toggleLevel(level) {
    const { hiddenLevels } = this;
    if (!hiddenLevels.delete(level)) hiddenLevels.add(level);
    this.setHiddenLevels(hiddenLevels);
  }

  /** Show the level of `result` if it is hidden by default, unless the URL specifies the hidden levels. */
  unhideLevel(result) {
    const level = getLevelFilter(result);
    if (level === this.defaultHiddenLevel && !urlState.filters.has("hide")) this.toggleLevel(level);
  }

  setFilter(name, value) {
    urlState.setFilter(name, value);
    this.applyFilters();
  }

  /** Update the controls and the list from the filters in the URL. */
  applyFilters() {
    if (this.appliedFilters === String(urlState.filters)) return;
    this.appliedFilters = String(urlState.filters);
    urlState.updateLinks();
    const query = urlState.filters.get("search") ?? "";
    if (this.searchBox.value !== query) this.searchBox.value = query;

    const predicates = [...this.menus.flatMap((menu) => menu.readPredicates()), ...parseQuery(query)];
    const isMatch = (result) => predicates.every((predicate) => predicate(result));
    const matchesByLevel = new Map(this.levels.map((level) => [level, this.resultsByLevel.get(level).filter(isMatch)]));
    const { hiddenLevels } = this;
    this.levels.forEach((level, index) => {
      const label = `${LEVEL_FILTER_LABELS[level]} ${formatNumber(matchesByLevel.get(level).length)}`;
      this.levelButtons[index].replaceChildren(createElement("span.dot"), label);
      this.levelButtons[index].setAttribute("aria-pressed", !hiddenLevels.has(level));
    });

    const visibleLevels = this.levels.filter((level) => !hiddenLevels.has(level));
    const visibleResults = [].concat(...visibleLevels.map((level) => matchesByLevel.get(level)));
    this.groups = [...Map.groupBy(visibleResults, (result) => result.rule)];
    this.countLabel.textContent = `${formatNumber(visibleResults.length)} of ${formatNumber(results.length)}`;
    this.container.replaceChildren(
      visibleResults.length ? createPagedList(this.groups, createRuleGroup) : this.createEmptyMessage(matchesByLevel),
    );
  }

  /** Create the message for an empty list, with a button that shows any matches in hidden levels. */
  createEmptyMessage(matchesByLevel) {
    const levels = this.levels.filter((level) => matchesByLevel.get(level).length);
    if (!levels.length) return createElement("p.empty", {}, "No diagnostic matches.");
    const count = levels.reduce((sum, level) => sum + matchesByLevel.get(level).length, 0);
    const state = String(levels) === "inactive" ? LEVEL_FILTER_LABELS.inactive.toLowerCase() : "hidden";
    const showMatches = () => {
      this.setHiddenLevels(new Set([...this.hiddenLevels].filter((level) => !levels.includes(level))));
      this.container.querySelector(".item").focus();
    };
    const [verb, buttonText] = count === 1 ? ["matches", "Show it"] : ["match", "Show them"];
    const button = createElement("button", { onclick: showMatches }, buttonText);
    return createElement("p.empty.row", {}, `${formatCount(count, `${state} diagnostic`)} ${verb}. `, button);
  }

  /** Expand the list to `result` and return its row, or undefined if the filters exclude it. */
  revealResult(result) {
    const group = this.groups.find(([rule]) => rule === result.rule);
    if (group?.[1].includes(result)) return this.container.firstChild.revealItem(group).revealResult(result);
  }
}

const resultList = new ResultList();
