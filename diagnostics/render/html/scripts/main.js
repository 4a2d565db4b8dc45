// Initializes the page, and handles its global keys and buttons.

const THEME_KEY = "diagnostics-theme";

/** Return `callback(localStorage)`, or null if there is no storage, as in the sandboxed frames of some CI systems. */
function accessStorage(callback) {
  try {
    return callback(localStorage);
  } catch {
    return null;
  }
}

function restoreTheme() {
  const theme = accessStorage((storage) => storage.getItem(THEME_KEY));
  if (theme) document.documentElement.dataset.theme = theme;
}

function toggleTheme() {
  const { dataset } = document.documentElement;
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (dataset.theme ?? systemTheme) === "dark" ? "light" : "dark";
  // Selecting the system theme removes the override, so that the page follows later changes of it.
  if (theme === systemTheme) delete dataset.theme;
  else dataset.theme = theme;
  accessStorage((storage) => (theme === systemTheme ? storage.removeItem(THEME_KEY) : storage.setItem(THEME_KEY, theme)));
}

/** Focus the next visible row if `direction` is 1, or the previous one if it is -1. */
function focusAdjacentRow(event, direction) {
  const container = event.target.closest("[role=tabpanel], .pane");
  const visibleRows = [...container.querySelectorAll(".item")].filter((row) => row.offsetParent);
  visibleRows[visibleRows.indexOf(event.target) + direction]?.focus();
  event.preventDefault();
}

function handlePageKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  if (event.key === "Escape" && getById("overview").hidden) {
    closeInspector();
  } else if (event.key === "/" && getById("search")) {
    event.preventDefault();
    getById("lists").querySelector("[role=tab]").click();
    getById("search").focus();
  } else if (event.target.matches(".item") && ["ArrowUp", "ArrowDown"].includes(event.key)) {
    focusAdjacentRow(event, event.key === "ArrowUp" ? -1 : 1);
  }
}

/** Expand the list or the tree to `target`, and return its row if it has one. */
const revealRow = (target) => (isPass(target) ? passTree.revealPass(target) : resultList.revealResult(target));

/** Follow an internal link without changing the filters, the tab or the scroll position. */
function handleLinkClick(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  saveFocus(link);
  urlState.setTarget(findTarget(link.hash));
  if (urlState.target) revealRow(urlState.target);
  renderSelection();
}

/** Update the page from the URL: on load, on Back and Forward, and when the user edits it. */
function applyUrlState() {
  urlState.readHash();
  resultList.applyFilters();
  const { target } = urlState;
  if (target) getById("lists").querySelectorAll("[role=tab]")[Number(isPass(target))].click();
  if (target && !isPass(target)) resultList.unhideLevel(target);
  const row = target && revealRow(target);
  renderSelection();
  if (!row) return;
  row.scrollIntoView({ block: "nearest" });
  saveFocus(row);
}

restoreTheme();
getById("lists").append(
  createTabs({ Diagnostics: () => resultList.elements, ...(passes.length && { Passes: () => passTree.renderTree() }) }),
);
for (const placeholder of document.querySelectorAll("[data-run]")) {
  placeholder.replaceWith(createOtherPropertiesSection(runs[placeholder.dataset.run].otherProperties) ?? "");
}
getById("theme").addEventListener("click", toggleTheme);
getById("zoom-in")?.addEventListener("click", () => flameChart.scaleWindow(0.5));
getById("zoom-out")?.addEventListener("click", () => flameChart.scaleWindow(2));
getById("zoom-reset")?.addEventListener("click", () => flameChart.resetZoom());
addDividerListeners(getById("divider"));
document.addEventListener("click", handleLinkClick);
document.addEventListener("keydown", handlePageKey);
addEventListener("hashchange", applyUrlState);
addEventListener("resize", updateInertState);
scrollToSpans(getById("verdict"));
applyUrlState();
