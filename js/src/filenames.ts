/** The name for another format: what the user typed stays, and the ending follows. */
export function renamed(name: string, from: string, to: string): string {
  const ends = from !== "" && name.toLowerCase().endsWith(from);
  return (ends ? name.slice(0, -from.length) : name) + to;
}
