// The state that the URL stores: the selection and the filters, as in `#result-3?search=conv&hide=note`.
// It is all in the fragment, which is not sent to a server and does not invalidate a signed URL.

const TARGET_PATTERN = /^#(result|pass)-(\d+)(?:\?|$)/;

/** Return the result or pass that `hash` names, or undefined. */
function findTarget(hash) {
  const [, kind, index] = hash.match(TARGET_PATTERN) ?? [];
  return { result: results, pass: passes }[kind]?.[index];
}

/** Show a notice if `hash` names a result or a pass that the log lacks, and hide it otherwise. */
function updateMissingTargetNotice(hash) {
  const [, kind, index] = hash.match(TARGET_PATTERN) ?? [];
  const notice = getById("missing-target");
  notice.hidden = !kind || Boolean(findTarget(hash));
  if (notice.hidden) return;
  notice.textContent = `The link's target, ${kind} ${index}, is missing from this page. The link may be for another log.`;
  scrollTo(0, 0);
}

const urlState = {
  target: null,
  filters: new URLSearchParams(),

  readHash() {
    this.target = findTarget(location.hash);
    this.filters = new URLSearchParams(location.hash.match(/\?.*/)?.[0]);
    updateMissingTargetNotice(location.hash);
  },

  /** Return the URL fragment that opens `target`, which may be null, with the current filters. */
  formatHash(target) {
    return (target?.hash ?? "#") + (this.filters.size ? `?${this.filters}` : "");
  },

  /** Write the current filters into every internal link, so that a copied link keeps them. */
  updateLinks() {
    for (const link of document.querySelectorAll('a[href^="#"]')) {
      link.setAttribute("href", this.formatHash(findTarget(link.hash)));
    }
  },

  /** Return the links to `target` in `container`. */
  findLinks(target, container = document) {
    return container.querySelectorAll(`a[href="${this.formatHash(target)}"]`);
  },

  /** Select `target`, or nothing if it is null. A change adds a history entry. */
  setTarget(target) {
    const hasChanged = target !== this.target;
    this.target = target;
    if (hasChanged) this.writeHash("pushState");
  },

  /** Set the filter `name`, or remove it if `value` is null. This adds no history entry. */
  setFilter(name, value) {
    if (value === null) this.filters.delete(name);
    else this.filters.set(name, value);
    this.writeHash("replaceState");
  },

  writeHash(historyMethod) {
    const hash = this.formatHash(this.target);
    updateMissingTargetNotice(hash);
    try {
      history[historyMethod](null, "", location.href.split("#")[0] + hash);
    } catch {
      // A browser may reject the call, as when it rate-limits them. The page still works with a stale URL.
    }
  },
};
