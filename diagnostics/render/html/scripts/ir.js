// Renders an IR snapshot, and highlights a result's line and the lines that the pass changed.

const MAX_RENDERED_IR_LINES = 2000;
const IR_SCROLL_MARGIN = 60; // pixels above the current line

/** Render the snapshot of `side`, "before" or "after", at the line of `result` if given, or else at the first change. */
function renderSnapshot(pass, side, result) {
  const { name, lineIndexes, offset, lineCount, unavailableReason } = snapshots[pass[side]];
  if (!lineIndexes) return createElement("p.muted", {}, `The snapshot ${name} ${unavailableReason}.`);

  const { changedIndexes, startIndexes, isComplete } = findChanges(pass, side);
  const resultIndex = result && result.ir.line - offset - 1;
  const highlightedIndex = resultIndex in lineIndexes ? resultIndex : undefined;
  const view = createElement("div.ir.wrapped", { tabindex: 0, role: "region", "aria-label": name });
  let currentIndex = highlightedIndex ?? startIndexes[0] ?? 0;

  function renderLine(index) {
    const line = createElement("span.line", { "data-number": offset + index + 1 }, irLines[lineIndexes[index]]);
    line.classList.toggle(SIDES[side].className, changedIndexes.has(index));
    if (index !== highlightedIndex) return line;
    line.classList.add("highlighted", result.level);
    if (result.level !== "none") line.append(createElement("span.label", {}, result.message));
    return line;
  }

  /** Render the lines around `targetIndex`, and scroll to it. */
  function goToLine(targetIndex) {
    currentIndex = targetIndex;
    const start = Math.max(Math.min(targetIndex - MAX_RENDERED_IR_LINES / 2, lineIndexes.length - MAX_RENDERED_IR_LINES), 0);
    const end = Math.min(start + MAX_RENDERED_IR_LINES, lineIndexes.length);
    const lineElements = Array.from({ length: end - start }, (_, index) => renderLine(start + index));
    const createMoreButton = (count, noun, boundaryIndex) => {
      const onclick = () => (goToLine(boundaryIndex), view.focus());
      return count ? [createElement("button.show-more", { onclick }, formatCount(count, noun))] : [];
    };
    view.replaceChildren(
      ...createMoreButton(start, "earlier line", start),
      createElement("pre", {}, lineElements),
      ...createMoreButton(lineIndexes.length - end, "later line", end),
    );
    requestAnimationFrame(() => {
      const line = lineElements[targetIndex - start];
      view.scrollTop = line ? line.offsetTop - IR_SCROLL_MARGIN : 0;
      line?.scrollIntoView({ block: "nearest" });
    });
  }

  goToLine(currentIndex);
  const goToNextChange = () => goToLine(startIndexes.find((index) => index > currentIndex) ?? startIndexes[0]);
  const hasOtherChanges = startIndexes.some((index) => index !== currentIndex);
  const caption = createElement(
    "div.row",
    {},
    createElement("span.mono.muted", {}, `${name}, ${formatCount(lineCount, "line")}`),
    hasOtherChanges && createElement("button.align-end", { onclick: goToNextChange }, "Next change"),
  );
  const storedRange = `${formatNumber(offset + 1)} to ${formatNumber(offset + lineIndexes.length)} of ${formatNumber(lineCount)}`;
  const warnings = [
    lineIndexes.length < lineCount && `These are lines ${storedRange}. The others were omitted to limit the page's size.`,
    !isComplete && pass.changed && "The diff in the log is incomplete, so some changes may not be marked.",
    result?.ir.line > lineCount && `The snapshot ends before line ${formatNumber(result.ir.line)}, which the diagnostic refers to.`,
  ];
  return [caption, ...warnings.filter(Boolean).map((text) => createElement("p.muted", {}, text)), view];
}

/** Return a renderer for `createTabs` for each snapshot of `pass`. It opens at the most severe of `candidateResults` in it. */
function getSnapshotRenderers(pass, candidateResults) {
  const findResult = (snapshotIndex) => sortBySeverity(candidateResults).find((result) => result.ir?.snapshot === snapshotIndex);
  const { before, after } = pass;
  return {
    ...(before !== undefined && { "IR before": () => renderSnapshot(pass, "before", findResult(before)) }),
    ...(after !== undefined && { "IR after": () => renderSnapshot(pass, "after", findResult(after)) }),
  };
}
