// The flame chart: a lane for each thread and a bar for each pass, in a time window that zooms and pans.

const ROW_HEIGHT = 22; // pixels, like the widths below
const MIN_BAR_WIDTH = 3; // Of the narrower bars in one slot, only that with the highest priority is rendered.
const MIN_GLYPH_WIDTH = 17;
const MIN_LABEL_WIDTH = 48;
const MIN_TICK_SPACING = 90;
const MIN_DRAG_DISTANCE = 4;
const MIN_WINDOW_DURATION = 100; // nanoseconds
const FADE_FRACTION = 0.1; // A pass with no recorded end is extended by this fraction of the chart, and fades out.
const STATUS_PRIORITIES = { ok: 0, changed: 1, skipped: 2, interrupted: 3, failed: 4 };
const STATUS_GLYPHS = { interrupted: "!", failed: "✕" };

const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);

class FlameChart {
  constructor(container) {
    this.container = container;
    this.minTime = passes.reduce((min, pass) => Math.min(min, pass.start), Infinity);
    const lastRecordedTime = passes.reduce((max, pass) => Math.max(max, pass.start + pass.duration), 0);
    this.fadeDuration = Math.max(lastRecordedTime - this.minTime, MIN_WINDOW_DURATION) * FADE_FRACTION;
    this.maxTime = passes.reduce((max, pass) => Math.max(max, pass.start + this.getBarDuration(pass)), 0);
    this.axis = createElement("div.axis", { "aria-hidden": true });
    this.laneElements = lanes.map(({ name, rowCount }) => {
      const lane = createElement("div.lane", { role: "group", "aria-label": name });
      lane.style.height = `${rowCount * ROW_HEIGHT}px`;
      container.append(createElement("div.lane-name.truncated", {}, name), lane);
      return lane;
    });
    container.prepend(this.axis);
    this.barsByPass = new Map();
    this.activePass = passes[0]; // Only its bar is in the tab order. The arrow keys change it.
    this.addListeners();
    this.resetZoom();
    this.scrollToLane(results.find((result) => result.isCrash)?.pass?.lane);
  }

  getBarDuration(pass) {
    return pass.duration + (pass.isLowerBound ? this.fadeDuration : 0);
  }

  /** Scroll to the lane at `index`, if any. With many ranks, that of the crashed one may be out of view. */
  scrollToLane(index) {
    const getBottom = (element) => element.getBoundingClientRect().bottom;
    if (index) this.container.scrollTop = getBottom(this.laneElements[index]) - getBottom(this.container) + ROW_HEIGHT / 2;
  }

  addListeners() {
    const { container } = this;
    new ResizeObserver(() => this.axis.clientWidth === this.renderedWidth || this.renderChart()).observe(this.axis);
    container.addEventListener("keydown", (event) => this.handleKey(event));
    container.addEventListener("wheel", (event) => this.handleWheel(event), { passive: false });
    container.addEventListener("pointerdown", (event) => this.handlePointerDown(event));
    container.addEventListener("dragstart", (event) => event.preventDefault());
    container.addEventListener("click", (event) => this.wasDragged && event.detail && event.preventDefault());
  }

  /** Show `duration` nanoseconds from `start`, limited to the time range of the passes. */
  setWindow(start, duration) {
    const totalDuration = Math.max(this.maxTime - this.minTime, MIN_WINDOW_DURATION);
    this.windowDuration = clampValue(duration, MIN_WINDOW_DURATION, totalDuration);
    this.windowStart = clampValue(start, this.minTime, this.minTime + totalDuration - this.windowDuration);
    this.renderChart();
  }

  resetZoom() {
    this.setWindow(this.minTime, Infinity);
  }

  /** Multiply the window's duration by `factor`. The time at the fraction `pivot` of the window does not move. */
  scaleWindow(factor, pivot = 0.5) {
    this.setWindow(this.windowStart + this.windowDuration * pivot * (1 - factor), this.windowDuration * factor);
  }

  zoomToPass(pass) {
    this.setWindow(pass.start - this.getBarDuration(pass) * 0.05, this.getBarDuration(pass) * 1.1);
    this.barsByPass.get(pass)?.scrollIntoView({ block: "nearest" });
  }

  /** Make `pass` the active pass, and pan to it if it is outside the window. */
  revealPass(pass) {
    this.activePass = pass;
    if (!this.isInWindow(pass)) this.setWindow(pass.start - this.windowDuration / 4, this.windowDuration);
    else if (this.barsByPass.has(pass)) this.updateTabOrder();
    else this.renderChart();
  }

  isInWindow(pass) {
    const windowEnd = this.windowStart + this.windowDuration;
    return pass.start <= windowEnd && pass.start + this.getBarDuration(pass) >= this.windowStart;
  }

  /** Return the passes that get a bar at `scale` pixels per nanosecond. */
  selectVisiblePasses(scale) {
    const getPriority = (pass) => (pass === this.activePass ? Infinity : STATUS_PRIORITIES[getStatusClass(pass)]);
    const passesBySlot = new Map();
    for (const pass of passes) {
      if (!this.isInWindow(pass)) continue;
      const column = Math.floor(((pass.start - this.windowStart) * scale) / MIN_BAR_WIDTH);
      const slot = this.getBarDuration(pass) * scale < MIN_BAR_WIDTH ? `${pass.lane} ${pass.row} ${column}` : pass;
      const existingPass = passesBySlot.get(slot);
      if (!existingPass || getPriority(pass) > getPriority(existingPass)) passesBySlot.set(slot, pass);
    }
    return passesBySlot.values();
  }

  renderChart() {
    const width = this.axis.clientWidth || 1;
    this.renderedWidth = width;
    const scale = width / this.windowDuration;
    const hadFocus = this.container.contains(document.activeElement);
    this.barsByPass.clear();
    for (const lane of this.laneElements) lane.replaceChildren();
    for (const pass of this.selectVisiblePasses(scale)) {
      const left = clampValue((pass.start - this.windowStart) * scale, 0, width - MIN_BAR_WIDTH - 1);
      const right = Math.min((pass.start + this.getBarDuration(pass) - this.windowStart) * scale, width);
      this.barsByPass.set(pass, this.laneElements[pass.lane].appendChild(createBar(pass, left, right - left)));
    }
    this.renderAxis(scale);
    const activeBar = this.updateTabOrder();
    if (hadFocus) activeBar?.focus({ preventScroll: true });
  }

  /** Put only the bar of the active pass, or else the first bar, in the tab order. Return that bar. */
  updateTabOrder() {
    const activeBar = this.barsByPass.get(this.activePass) ?? this.barsByPass.values().next().value;
    for (const bar of this.barsByPass.values()) bar.tabIndex = bar === activeBar ? 0 : -1;
    return activeBar;
  }

  renderAxis(scale) {
    const minInterval = Math.max(MIN_TICK_SPACING / scale, 1);
    const power = 10 ** Math.floor(Math.log10(minInterval));
    const interval = [1, 2, 5, 10].find((multiple) => multiple * power >= minInterval) * power;
    const [unit, unitNanoseconds] = TIME_UNITS.find(([, nanoseconds]) => interval * 10 >= nanoseconds) ?? ["ns", 1];
    const firstTickIndex = Math.ceil(this.windowStart / interval);
    const ticks = Array.from({ length: Math.ceil(this.windowDuration / interval) }, (_, index) => {
      const time = (firstTickIndex + index) * interval;
      const tick = createElement("span", {}, `${formatNumber(time / unitNanoseconds)} ${unit}`);
      tick.style.left = `${(time - this.windowStart) * scale}px`;
      return tick;
    });
    const isWithinAxis = (tick) => parseFloat(tick.style.left) + MIN_LABEL_WIDTH <= this.windowDuration * scale;
    this.axis.replaceChildren(...ticks.filter(isWithinAxis));
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const currentPass = [...this.barsByPass].find(([, bar]) => bar === event.target)?.[0] ?? this.activePass;
    const siblings = currentPass.parent?.children ?? rootPasses;
    const focusPass = (pass = currentPass) => {
      this.revealPass(pass);
      this.barsByPass.get(pass)?.focus();
    };
    const pivot = clampValue((currentPass.start + currentPass.duration / 2 - this.windowStart) / this.windowDuration, 0, 1);
    const action = {
      ArrowLeft: () => focusPass(siblings[siblings.indexOf(currentPass) - 1]),
      ArrowRight: () => focusPass(siblings[siblings.indexOf(currentPass) + 1]),
      ArrowUp: () => focusPass(currentPass.parent),
      ArrowDown: () => focusPass(currentPass.children[0]),
      "+": () => this.scaleWindow(0.5, pivot),
      "=": () => this.scaleWindow(0.5, pivot),
      "-": () => this.scaleWindow(2, pivot),
      0: () => this.resetZoom(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  handleWheel(event) {
    const { left, width } = this.axis.getBoundingClientRect();
    if (event.ctrlKey || event.metaKey) {
      this.scaleWindow(Math.exp(event.deltaY / 200), (event.clientX - left) / width);
    } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.setWindow(this.windowStart + (event.deltaX / width) * this.windowDuration, this.windowDuration);
    } else {
      return;
    }
    event.preventDefault();
  }

  /** Pan the window while the primary button is down. */
  handlePointerDown(downEvent) {
    const initialStart = this.windowStart;
    const dragController = new AbortController();
    const addDragListener = (type, listener) => addEventListener(type, listener, { signal: dragController.signal });
    this.wasDragged = false;
    if (downEvent.button !== 0) return;
    addDragListener("pointermove", ({ clientX }) => {
      const distance = clientX - downEvent.clientX;
      this.wasDragged ||= Math.abs(distance) > MIN_DRAG_DISTANCE;
      const timeOffset = (distance / this.axis.clientWidth) * this.windowDuration;
      if (this.wasDragged) this.setWindow(initialStart - timeOffset, this.windowDuration);
    });
    addDragListener("pointerup", () => dragController.abort());
    addDragListener("pointercancel", () => dragController.abort());
  }
}

function createBar(pass, left, width) {
  const statusClass = getStatusClass(pass);
  const glyphs = [STATUS_GLYPHS[statusClass], pass.changed && "Δ"].filter(Boolean).join("");
  const label = width >= MIN_LABEL_WIDTH ? `${glyphs} ${pass.name}`.trim() : glyphs.slice(0, 1);
  const bar = createLink(pass, `a.bar.${statusClass}`, width >= MIN_GLYPH_WIDTH && label);
  bar.classList.toggle("has-failed-child", !pass.errorCount && pass.children.some((child) => child.status === "failed"));
  bar.classList.toggle("unfinished", Boolean(pass.isLowerBound));
  const time = pass.skipped ? "skipped" : formatPassTime(pass);
  const states = [pass.status !== "ok" && pass.status, pass.errorCount && "has errors", pass.changed && "changed IR"];
  bar.title = bar.ariaLabel = [pass.name, pass.location, time, ...states].filter(Boolean).join(", ");
  bar.style.left = `${left}px`;
  bar.style.top = `${pass.row * ROW_HEIGHT}px`;
  bar.style.width = `${Math.max(width - 1, MIN_BAR_WIDTH)}px`;
  return bar;
}

const flameChart = passes.length ? new FlameChart(getById("flame")) : null;
