// Which rows the tree has. As in debugprint, a node is opened in one place only. No walk recurses: chains are deep.
class Rows {
  constructor(tables) {
    this.tables = tables;
    this.prune(0);
  }

  kind(node) {
    return this.tables.kinds[this.tables.kindOf[node]];
  }

  // `rules` has a bit for each rule that is on. What was opened or folded by hand is forgotten.
  prune(rules) {
    this.rules = rules;
    this.byHand = new Map();
    // Of a node that was opened by hand, the parent under which that was done.
    this.home = new Map();
    this.build();
  }

  build() {
    const { children, roots } = this.tables;
    this.all = [];
    this.openAt = new Int32Array(children.length).fill(-1);
    const stack = roots.map((node, place) => ({ node, place, depth: 0, above: -1, parent: -1 })).reverse();
    while (stack.length) {
      const row = stack.pop();
      const { node, parent } = row;
      const number = this.all.push(row) - 1;
      const wanted = this.byHand.get(node) ?? (this.kind(node).rules & this.rules) !== 0;
      if (wanted && children[node].length && this.openAt[node] < 0 && (this.home.get(node) ?? parent) === parent) {
        this.openAt[node] = number;
        for (let place = children[node].length - 1; place >= 0; place--) {
          stack.push({ node: children[node][place], place, depth: row.depth + 1, above: number, parent: node });
        }
      }
    }
  }

  state(number) {
    const { node } = this.all[number];
    if (!this.tables.children[node].length) return "leaf";
    return this.openAt[node] < 0 ? "folded" : this.openAt[node] === number ? "open" : "elsewhere";
  }

  // Returns the row that it is on afterwards, or where it is open already.
  toggle(number) {
    const { node, parent } = this.all[number];
    const state = this.state(number);
    if (state === "leaf") return number;
    if (state === "elsewhere") return this.openAt[node];
    this.byHand.set(node, state === "folded");
    this.home.set(node, parent);
    this.build();
    const row = this.all.findIndex((each) => each.node === node && each.parent === parent);
    return row < 0 ? this.reveal(node) : row;
  }

  find(node) {
    return this.openAt[node] < 0 ? this.all.findIndex((row) => row.node === node) : this.openAt[node];
  }

  // Opens the shortest way to the node, unless it has a row already. Returns that row.
  reveal(node) {
    if (this.find(node) < 0) {
      this.parents ??= this.nearestParents();
      for (let above = this.parents[node]; above >= 0; above = this.parents[above]) {
        this.byHand.set(above, true);
        this.home.delete(above);
      }
      this.build();
    }
    return this.find(node);
  }

  nearestParents() {
    const { children, roots } = this.tables;
    const parents = new Array(children.length);
    const queue = [...roots];
    for (const root of roots) parents[root] = -1;
    for (const node of queue) {
      for (const child of children[node]) {
        if (parents[child] !== undefined) continue;
        parents[child] = node;
        queue.push(child);
      }
    }
    return parents;
  }

  // The nodes that have every word in their op, name, place or expression, in order of execution.
  search(query) {
    const { kinds, kindOf, sites } = this.tables;
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    this.texts ??= kinds.map(({ op, name, site }) => {
      const { place, quote, library } = sites[site];
      return [op, name, place, quote[1], library].join(" ").toLowerCase();
    });
    const found = this.texts.map((text) => words.length > 0 && words.every((word) => text.includes(word)));
    return [...kindOf.keys()].filter((node) => found[kindOf[node]]);
  }
}
