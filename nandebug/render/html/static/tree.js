// The tree on the screen. Only the rows in view exist as elements, and users' text goes into them only as text.
const ROW_PIXELS = 26;
const INDENT_PIXELS = 14;
// Browsers cap an element's height, so a longer tree scrolls by more rows for each pixel.
const MAX_PIXELS = 8e6;
const TWISTIES = { leaf: "", folded: "▸", open: "▾", elsewhere: "↗" };
const byId = (id) => document.getElementById(id);

function element(tag, className, ...content) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...content.filter(Boolean));
  return made;
}

const span = (className, text) => text && element("span", className, text);

function labels({ nans, infs }) {
  const label = (value, kind) => value && span(`nd-key nd-${kind.toLowerCase()}`, `${value.toLowerCase()} ${kind}`);
  if (nans === "NOT_NDARRAY") return [];
  return nans === "NO_TEST_VALUE" ? [span("tag", "no test value")] : [label(nans, "NaN"), label(infs, "Inf")];
}

class Tree {
  constructor(tables) {
    this.tables = tables;
    this.rows = new Rows(tables);
    this.box = byId("tree");
    this.first = this.selected = 0;
    this.matches = [];
    this.matching = new Set();
    this.listen();
    this.applyRules(tables.start);
  }

  get inView() {
    return Math.round(this.box.clientHeight / ROW_PIXELS);
  }

  // How far the box scrolls for each row.
  get pitch() {
    return (this.box.scrollHeight - this.box.clientHeight) / Math.max(this.rows.all.length - this.inView, 1);
  }

  listen() {
    this.box.addEventListener("scroll", () => {
      this.first = Math.round(this.box.scrollTop / (this.pitch || 1));
      this.draw();
    });
    this.box.addEventListener("keydown", (event) => this.onKey(event));
    // Not `click`: the first of two would replace the element that the second is on.
    this.box.addEventListener("mousedown", (event) => {
      const row = event.target.closest(".row");
      if (!row || event.button) return;
      event.preventDefault();
      this.box.focus({ preventScroll: true });
      const number = Number(row.dataset.row);
      this.select(event.target.closest(".twisty") || event.detail === 2 ? this.rows.toggle(number) : number);
    });
    addEventListener("resize", () => this.draw());
    byId("rules").addEventListener("change", () => this.applyRules(this.rows.all[this.selected].node));
    byId("fold").addEventListener("click", () => {
      for (const rule of byId("rules").querySelectorAll("input")) rule.checked = false;
      this.applyRules(this.rows.all[this.selected].node);
    });
    byId("search").addEventListener("input", (event) => this.search(event.target.value));
    byId("search").addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.step(event.shiftKey ? -1 : 1);
    });
    byId("previous").addEventListener("click", () => this.step(-1));
    byId("next").addEventListener("click", () => this.step(1));
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      byId("search").focus();
      byId("search").select();
    });
    document.addEventListener("click", (event) => {
      const link = event.target.closest("a[data-node]");
      if (!link) return;
      event.preventDefault();
      this.select(this.rows.reveal(Number(link.dataset.node)), true);
      byId("graph").scrollIntoView();
      this.box.focus({ preventScroll: true });
    });
  }

  onKey(event) {
    const at = this.selected;
    const state = this.rows.state(at);
    const { above } = this.rows.all[at];
    const move = {
      ArrowDown: () => at + 1,
      ArrowUp: () => at - 1,
      PageDown: () => at + this.inView,
      PageUp: () => at - this.inView,
      Home: () => 0,
      End: () => Infinity,
      ArrowRight: () => (state === "open" ? at + 1 : this.rows.toggle(at)),
      ArrowLeft: () => (state === "open" ? this.rows.toggle(at) : above < 0 ? at : above),
      Enter: () => this.rows.toggle(at),
      " ": () => this.rows.toggle(at),
    }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.select(move());
  }

  // Stays on this node, if the rules leave it a row.
  applyRules(node) {
    const inputs = [...byId("rules").querySelectorAll("input")];
    this.rows.prune(inputs.reduce((bits, input, bit) => bits | (input.checked << bit), 0));
    this.select(this.rows.find(node), true);
  }

  search(query) {
    this.matches = this.rows.search(query);
    this.matching = new Set(this.matches);
    // In a loop of many passes, the one to look at is the first that went wrong.
    this.match = Math.max(this.matches.findIndex((node) => this.rows.kind(node).counts), 0);
    byId("matches").value = query.trim() ? "No match" : "";
    this.step(0);
    this.draw();
  }

  step(by) {
    const count = this.matches.length;
    if (!count) return;
    this.match = (this.match + by + count) % count;
    byId("matches").value = `${(this.match + 1).toLocaleString("en")} of ${count.toLocaleString("en")}`;
    this.select(this.rows.reveal(this.matches[this.match]), true);
  }

  // After a jump, a row that was out of view comes near the top, with room for its operands.
  select(number, jump = false) {
    const count = this.rows.all.length;
    byId("extent").style.height = `${Math.min(count * ROW_PIXELS, MAX_PIXELS)}px`;
    this.selected = Math.max(Math.min(number, count - 1), 0);
    const lowest = this.selected - this.inView + 1;
    if (jump && (this.first < lowest || this.first > this.selected)) this.first = this.selected - 2;
    this.first = Math.max(Math.min(Math.max(this.first, lowest), this.selected, count - this.inView), 0);
    this.draw();
    this.box.scrollTop = this.first * this.pitch;
    this.describe(this.rows.all[this.selected].node);
  }

  draw() {
    const shown = this.rows.all.slice(this.first, this.first + this.inView);
    // Deep in a chain, the levels that every row in view is below are not indented for.
    const levels = Math.floor(this.box.clientWidth / 3.5 / INDENT_PIXELS);
    const depths = shown.map((row) => row.depth);
    const skipped = Math.max(...depths) > levels ? Math.min(...depths) : 0;
    const indents = depths.map((depth) => Math.min(depth - skipped, levels));
    byId("rows").replaceChildren(...shown.map((row, n) => this.row(row, this.first + n, indents[n])));
    if (byId(`row-${this.selected}`)) this.box.setAttribute("aria-activedescendant", `row-${this.selected}`);
    else this.box.removeAttribute("aria-activedescendant");
  }

  row({ node, depth, parent, place }, number, levels) {
    const { sites, loops, ranks, roots, children } = this.tables;
    const kind = this.rows.kind(node);
    const state = this.rows.state(number);
    const indent = element("span", "indent");
    indent.style.width = `${levels * INDENT_PIXELS}px`;
    const twisty = element("span", "twisty", TWISTIES[state]);
    twisty.ariaHidden = true;
    const row = element(
      "div",
      this.matching.has(node) ? "row match" : "row",
      indent,
      twisty,
      span("level", levels < depth && `⋮${depth}`),
      element("b", "op", kind.op),
      span("name", kind.name),
      ...labels(kind),
      span("tag", depth === 0 && node in ranks && `rank ${ranks[node]}`),
      span("tag", place >= loops[parent]?.operands && loops[parent].label),
      span("tag", state === "elsewhere" && `open ${this.rows.openAt[node] < number ? "above" : "below"}`),
      span("type", kind.type),
      span("place", sites[kind.site].place),
    );
    row.id = `row-${number}`;
    row.dataset.row = number;
    row.role = "treeitem";
    row.ariaLevel = depth + 1;
    row.ariaPosInSet = place + 1;
    row.ariaSetSize = (children[parent] ?? roots).length;
    row.ariaSelected = number === this.selected;
    if (state !== "leaf") row.ariaExpanded = state === "open";
    return row;
  }

  describe(node) {
    const { sites, ids, sizes } = this.tables;
    const kind = this.rows.kind(node);
    const { place, quote, library } = sites[kind.site];
    const facts = [
      kind.type,
      kind.counts,
      sizes[node] !== null && `root mean square ${sizes[node]}`,
      kind.cut && "earlier ops not kept",
    ];
    const where = [place, library, `id ${ids[node]}`];
    const source = element("code", "", quote[0], element("mark", "", quote[1]), quote[2]);
    byId("details").replaceChildren(
      element("p", "", element("b", "", kind.op), span("name", kind.name), ...where.map((text) => span("place", text))),
      element("p", "", facts.filter(Boolean).join(" · ")),
      source.textContent && element("pre", "nd-source", source),
    );
  }
}

if (byId("tables")) new Tree(JSON.parse(byId("tables").textContent));
