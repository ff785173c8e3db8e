// Answers the page's questions from the data inside an exported file. Python made every figure and tag; this only
// looks them up.

const EXPORT = byId("export") && JSON.parse(byId("export").textContent);
const EXPORT_SCOPE = ["service", "agent", "version", "category"];
const unpacked = new Map();

function unpack(packed) {
  if (!unpacked.has(packed)) {
    const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
    unpacked.set(
      packed,
      new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json(),
    );
  }
  return unpacked.get(packed);
}

const exported = {
  state: async () => EXPORT.state,

  /** Null where the export has no figures for the scope. */
  async overview(params) {
    const packed = EXPORT.overviews[JSON.stringify(EXPORT_SCOPE.map((name) => params[name] ?? null))];
    return packed ? unpack(packed) : null;
  },

  statistics: async (params) => (await exported.overview(params)).statistics,

  async issue({ id, ...params }) {
    const issue = (await exported.overview(params))?.issues.find((one) => one.id === id);
    if (!issue) throw new Error(`This export has no issue ${id} under these filters.`);
    return { ...issue, markdown: EXPORT.markdown[id] };
  },

  async runs({ q = "", offset = 0, limit, since, until, ...facets }) {
    const tags = Object.entries(facets).map(([name, value]) => `${name}=${value}`);
    const terms = q
      .toLowerCase()
      .split(/[\s"'`,:;{}[\]()]+/)
      .filter(Boolean);
    const texts = terms.length ? await unpack(EXPORT.words) : [];
    const inTime = ({ time_ms: time }) =>
      (!since || time >= Date.parse(since)) && (!until || (time && time < Date.parse(until)));
    const matches = (row, place) =>
      inTime(row) && tags.every((one) => row.tags.includes(one)) && terms.every((term) => texts[place].includes(term));
    const rows = (await unpack(EXPORT.rows)).filter(matches);
    rows.sort((first, second) => (second.id === q.trim()) - (first.id === q.trim()));
    return { total: rows.length, offset: Number(offset), runs: rows.slice(offset, Number(offset) + limit) };
  },

  async run({ key }) {
    const rows = await unpack(EXPORT.rows);
    const named = rows.filter((one) => one.id === key || one.keys.includes(key));
    const row = rows.find((one) => one.key === key) ?? (named.length === 1 && named[0]);
    if (!row)
      throw new Error(
        named.length ? `Several runs have the id ${key}. Search for it in the runs.` : `This export has no run ${key}.`,
      );
    if (row.chunk === null) return { row, issues: [], omitted: EXPORT.state.notice };
    return (await unpack(EXPORT.chunks[row.chunk]))[row.key];
  },

  compare: async (params) => (await exported.run(params)).compare,
};
