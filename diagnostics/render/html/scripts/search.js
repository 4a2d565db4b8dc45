// Matches results against the query in the search box.

const IDENTIFIER_PATH = /fingerprints|guid$/i; // These values are random, so only an exact match counts.
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&amp;": "&", "&quot;": '"', "&#34;": '"', "&#39;": "'", "&#x27;": "'" };
const fragmentTexts = [];

/** Return the lowercase text of the fragment at `index`, without its markup. */
function getFragmentText(index) {
  fragmentTexts[index] ??= fragments[index]
    .replace(/<[^>]*>|&[#\w]+;/g, (markup) => ENTITIES[markup] ?? "")
    .toLowerCase();
  return fragmentTexts[index];
}

function buildSearchText(result) {
  const { message, passPath, node, process, kind, states = [], tags = [] } = result;
  const texts = [message, formatResultLocation(result), passPath.join("/"), node, process.name, kind];
  return [...texts, ...states, ...tags].join("\n").toLowerCase();
}

function matchesRule(rule, phrase) {
  const text = [rule.tool, rule.id, rule.name, rule.summary, formatSeverity(rule)].join("\n").toLowerCase();
  return text.includes(phrase) || rule.otherProperties.some((property) => matchesProperty(property, phrase));
}

function matchesProperty([path, value], phrase) {
  const text = value.toLowerCase();
  return text.includes(phrase) && (text === phrase || !IDENTIFIER_PATH.test(path));
}

/** Return a predicate on results for each word or "quoted phrase" of `query`. `rank 1` and `pid 7` select a process. */
function parseQuery(query) {
  const terms = query.toLowerCase().matchAll(/(?<processId>(?:rank|pid) \d+)(?!\S)|"(?<phrase>[^"]+)"|\S+/g);
  return [...terms].map(({ 0: term, groups: { processId, phrase = term } }) => {
    const matchesProcess = (process) => process.name.split(/ · |, /).includes(processId);
    if (processId && processes.some(matchesProcess)) return (result) => matchesProcess(result.process);
    const matchingRules = new Set(rules.filter((rule) => matchesRule(rule, phrase)));
    return (result) =>
      matchingRules.has(result.rule) ||
      (result.searchText ??= buildSearchText(result)).includes(phrase) ||
      result.fragmentIndexes.some((index) => getFragmentText(index).includes(phrase)) ||
      getOtherProperties(result).some((property) => matchesProperty(property, phrase));
  });
}
