// Gives each name one colour, which it has everywhere for as long as it is on the page.

const COLOURS = 10;

export class Palette {
  #slots = new Map();
  #first;

  /** Starts at colour `first`. Each palette has its own, so that a band is not taken for a tenant. */
  constructor(first) {
    this.#first = first;
  }

  /** Frees the colours of names that have gone, and gives each new name the least used colour. */
  keep(names) {
    for (const name of this.#slots.keys()) if (!names.includes(name)) this.#slots.delete(name);
    for (const name of names.filter((name) => name !== null && !this.#slots.has(name))) {
      const uses = Array(COLOURS).fill(0);
      for (const slot of this.#slots.values()) uses[slot]++;
      this.#slots.set(name, uses.indexOf(Math.min(...uses)));
    }
  }

  /** Returns the CSS variable that holds this name's colour. */
  of(name) {
    return this.#slots.has(name) ? `--series-${(this.#first + this.#slots.get(name)) % COLOURS}` : "--muted";
  }
}
