/** Finding things by a few typed letters. */

/** Those that have every word in their name or description: the exact name first, then names that begin so. */
export function matching<Thing>(things: Iterable<Thing>, query: string, texts: (thing: Thing) => [string, string]) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const ranks: Thing[][] = [[], [], [], []];
  for (const thing of things) {
    const [name = "", about = ""] = texts(thing).map((text) => text.toLowerCase());
    if (!words.every((word) => name.includes(word) || about.includes(word))) continue;
    const named = words.every((word) => name.includes(word));
    ranks[name === words.join("") ? 0 : name.startsWith(words.join("")) ? 1 : named ? 2 : 3]?.push(thing);
  }
  return ranks.flat();
}
