// A name has one colour everywhere, for as long as it is on the page.

const COLOURS = 10;

export class Palette {
  #slots = new Map();
  #first;

  /** Palettes begin at different colours, so that a band is not taken for a tenant. */
  constructor(first) {
    this.#first = first;
  }

  /** Frees the colours of names that have gone, and gives each new one the least used. */
  keep(names) {
    for (const name of this.#slots.keys()) if (!names.includes(name)) this.#slots.delete(name);
    for (const name of names.filter((name) => name !== null && !this.#slots.has(name))) {
      const uses = Array(COLOURS).fill(0);
      for (const slot of this.#slots.values()) uses[slot]++;
      this.#slots.set(name, uses.indexOf(Math.min(...uses)));
    }
  }

  /** The name of a CSS variable. */
  of(name) {
    return this.#slots.has(name) ? `--series-${(this.#first + this.#slots.get(name)) % COLOURS}` : "--muted";
  }
}
