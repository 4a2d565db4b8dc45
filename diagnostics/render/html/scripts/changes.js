// Finds the lines of a snapshot that a pass changed, from the diff in the pass's result.

const SIDES = {
  before: { sign: "-", className: "removed", oppositeSide: "after" },
  after: { sign: "+", className: "added", oppositeSide: "before" },
};
const HUNK_HEADER = /^@@ -(?<before>\d+)(?<beforeIsEmpty>,0)?\S* \+(?<after>\d+)(?<afterIsEmpty>,0)?\S* @@/;

/** Return the lines of the last diff in the result of `pass`. That is the IR diff, which is logged when the pass ends. */
function getDiffLines(pass) {
  const fragmentIndexes = results[pass.result]?.fragmentIndexes ?? [];
  const diff = fragmentIndexes.flatMap((index) => [...parseFragment(index).querySelectorAll("pre.diff")]).at(-1);
  return [...(diff?.querySelectorAll(".line") ?? [])].map((line) => line.textContent);
}

/**
 * Match `diffLines` against the snapshot of `side`, and return what `findChanges` returns.
 * Either may be truncated, so a hunk is applied only while its lines equal those of the snapshot.
 */
function matchDiff(diffLines, { lineIndexes, offset }, side) {
  const removeWhitespace = (text) => text.replace(/\s/g, ""); // A diff's sign shifts the tab stops.
  const changedIndexes = new Set();
  const startIndexes = [];
  let isComplete = diffLines.length > 0;
  let isInChange = false;
  let index = NaN; // the current position in `lineIndexes`; NaN outside a matching hunk
  const matchesSnapshot = (line) =>
    index in lineIndexes && removeWhitespace(irLines[lineIndexes[index]]) === removeWhitespace(line.slice(1));
  for (const line of diffLines) {
    const header = line.match(HUNK_HEADER)?.groups;
    const isChange = !header && "+-".includes(line[0]);
    const isOnSide = line[0] === " " || line[0] === SIDES[side].sign;
    if (header) {
      index = header[side] - offset - (header[`${side}IsEmpty`] ? 0 : 1);
    } else if (isOnSide ? matchesSnapshot(line) : isChange) {
      // A pure insertion changes no line of "before", but it still has a start index there.
      const isChangeStart = isChange && !isInChange && index >= 0 && index <= lineIndexes.length;
      if (isChangeStart) startIndexes.push(Math.min(index, lineIndexes.length - 1));
      if (isChange && isOnSide) changedIndexes.add(index);
      index += isOnSide;
    } else {
      isComplete = false;
      index = index < 0 && isOnSide ? index + 1 : NaN; // A negative index precedes the stored part of the snapshot.
    }
    isInChange = isChange;
  }
  return { changedIndexes, startIndexes, isComplete };
}

/**
 * Return the indexes of the lines that `pass` changed in the snapshot of `side`, the index at which each change
 * starts, and whether the whole diff matched.
 */
function findChanges(pass, side) {
  const snapshot = snapshots[pass[side]];
  const opposite = snapshots[pass[SIDES[side].oppositeSide]];
  const changes = matchDiff(getDiffLines(pass), snapshot, side);
  if (changes.isComplete || !opposite?.lineIndexes || opposite.lineIndexes.length < opposite.lineCount) return changes;

  // Where the diff is truncated, a line has certainly changed only if the opposite snapshot lacks it.
  const { changedIndexes, startIndexes } = changes;
  const oppositeLines = new Set(opposite.lineIndexes);
  snapshot.lineIndexes.forEach((line, index) => oppositeLines.has(line) || changedIndexes.add(index));
  const allStarts = new Set([...startIndexes, ...[...changedIndexes].filter((index) => !changedIndexes.has(index - 1))]);
  return { ...changes, startIndexes: [...allStarts].sort((a, b) => a - b) };
}
