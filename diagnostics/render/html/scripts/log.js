// Parses the data that data.py built, and replaces its indexes with references.
// All the scripts form one module, in the order that page.py lists.

const log = JSON.parse(document.getElementById("log").textContent);
const { results, rules, runs, passes, passPaths, processes, lanes, fragments, snapshots, irLines } = log;

const rootPasses = [];
passes.forEach((pass, index) => {
  pass.hash = `#pass-${index}`;
  pass.status ??= "ok";
  pass.children = [];
  pass.results = [];
  pass.parent = passes[pass.parent];
  pass.process = processes[pass.process ?? 0];
  (pass.parent?.children ?? rootPasses).push(pass);
});
results.forEach((result, index) => {
  result.hash = `#result-${index}`;
  result.rule = rules[result.rule];
  result.passPath = passPaths[result.passPath]; // the pass names, from the root to the result's pass
  result.process = processes[result.process ?? 0];
  result.pass = passes[result.pass];
  result.pass?.results.push(result);
});

const isPass = (target) => Boolean(target?.children);

const LEVELS = ["error", "warning", "note", "none"];
const sortBySeverity = (items) => items.toSorted((a, b) => LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level));
const formatPassPath = (names) => names.join(" › ");
const formatRule = (rule) => [rule.id, rule.name].filter(Boolean).join(" ") || "No rule";
const formatSeverity = (rule) => rule.securitySeverity && `severity ${rule.securitySeverity}`;

/** Return the `[path, value]` pair of each property of `result` that the page does not otherwise render. */
function getOtherProperties(result) {
  const rows = (result.otherPropertyIndexes ?? []).map((index) => log.otherProperties[index]);
  return rows.map(([pathIndex, value]) => [log.propertyPaths[pathIndex], value]);
}

/** Return the ancestors of `pass`, from the root, followed by `pass`. */
function getAncestorChain(pass) {
  const chain = [];
  for (let ancestor = pass; ancestor; ancestor = ancestor.parent) chain.push(ancestor);
  return chain.reverse();
}

/** Return the CSS class for the most important state of `pass`. */
function getStatusClass(pass) {
  if (pass.errorCount) return "failed";
  if (pass.status !== "ok") return pass.status;
  if (pass.skipped) return "skipped";
  return pass.changed ? "changed" : "ok";
}

const TIME_UNITS = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]];

function formatDuration(nanoseconds) {
  for (const [unit, unitNanoseconds] of TIME_UNITS) {
    const value = nanoseconds / unitNanoseconds;
    if (value >= 0.9995) return `${value.toFixed(value < 9.995 ? 2 : value < 99.95 ? 1 : 0)} ${unit}`;
  }
  return `${Math.round(nanoseconds)} ns`;
}

/** Format a duration of `pass`. It is a lower bound if the process terminated during the pass. */
function formatPassTime(pass, nanoseconds = pass.duration - (pass.overhead ?? 0)) {
  if (!pass.isLowerBound) return formatDuration(nanoseconds);
  return nanoseconds ? `at least ${formatDuration(nanoseconds)}` : "time unknown";
}

const formatNumber = (value) => value.toLocaleString("en-US");
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
