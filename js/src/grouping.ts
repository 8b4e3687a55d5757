/** `Map.groupBy`, which Node 20 and browsers from before 2024 lack. */
export function groupBy<Thing, Key>(things: Thing[], keyOf: (thing: Thing) => Key): Map<Key, Thing[]> {
  const groups = new Map<Key, Thing[]>();
  for (const thing of things) {
    const key = keyOf(thing);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key)?.push(thing);
  }
  return groups;
}
