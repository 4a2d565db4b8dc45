// The passes as a tree, which also shows those that are too short to see in the flame chart.

const MAX_ONLY_CHILD_DEPTH = 8; // A pass with no siblings starts expanded, up to this depth.
const MAX_EXPANDED_FAILURES = 20;
const MAX_EXPANDED_DEPTH = 200;
const ROWS_BEFORE_LATE_FAILURE = 20;

/** Return the first failing passes and their ancestors. Passes with errors precede those with only a failure status. */
function findFailuresAndAncestors() {
  const isUnsuccessful = (pass) => pass.status !== "ok";
  const failingPasses = [
    ...passes.filter((pass) => pass.errorCount),
    ...passes.filter((pass) => !pass.errorCount && isUnsuccessful(pass) && !pass.children.some(isUnsuccessful)),
  ];
  return new Set(failingPasses.slice(0, MAX_EXPANDED_FAILURES).flatMap(getAncestorChain));
}

class PassTree {
  /** Render the tree. This is called when its tab is first selected. */
  renderTree() {
    this.failuresAndAncestors = findFailuresAndAncestors();
    this.rootList = this.renderSiblings(rootPasses, 0);
    if (isPass(urlState.target)) this.revealPass(urlState.target);
    return createElement("div.tree", {}, this.rootList);
  }

  renderSiblings(siblings, depth) {
    const failingPasses = siblings.filter((pass) => this.failuresAndAncestors.has(pass));
    const hasLateFailure = siblings.indexOf(failingPasses.at(-1)) >= ROWS_BEFORE_LATE_FAILURE * 2;
    const renderItem = (pass) => this.renderSubtree(pass, depth, siblings.length === 1);
    const list = createPagedList(siblings, renderItem, hasLateFailure ? ROWS_BEFORE_LATE_FAILURE : PAGE_SIZE);
    for (const pass of failingPasses) list.revealItem(pass);
    return list;
  }

  /** Render the row of `pass`. The element's `expandChildren()` renders its children and returns their list. */
  renderSubtree(pass, depth, isOnlyChild) {
    let branch;
    const setExpanded = (isExpanded) => {
      branch ??= subtree.appendChild(createElement("div.branch", {}, this.renderSiblings(pass.children, depth + 1)));
      branch.hidden = !isExpanded;
      toggle.setAttribute("aria-expanded", isExpanded);
      return branch.firstChild;
    };
    const onclick = () => setExpanded(branch?.hidden ?? true);
    const toggle = pass.children.length
      ? createElement("button.toggle", { "aria-label": `Passes in ${pass.name}`, "aria-expanded": false, onclick })
      : createElement("span.spacer");
    const subtree = createElement("div", {}, createElement("div.node", {}, toggle, createPassRow(pass)));
    subtree.expandChildren = () => setExpanded(true);

    const containsFailure = depth < MAX_EXPANDED_DEPTH && pass.children.some((child) => this.failuresAndAncestors.has(child));
    if (containsFailure || (pass.children.length && isOnlyChild && depth < MAX_ONLY_CHILD_DEPTH)) setExpanded(true);
    return subtree;
  }

  /** Expand the tree to `pass` and return its row, or undefined if the tree has not been rendered. */
  revealPass(pass) {
    let subtree;
    for (const ancestor of this.rootList ? getAncestorChain(pass).slice(0, MAX_EXPANDED_DEPTH) : []) {
      subtree = (subtree?.expandChildren() ?? this.rootList).revealItem(ancestor);
    }
    return subtree?.querySelector(".item");
  }
}

const passTree = new PassTree();
