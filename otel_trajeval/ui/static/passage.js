// One text of a run. A long one begins folded, around the quote if it holds one, and can always be opened whole.

const FOLDED = { characters: 360, lines: 4 };
const JSON_TOKEN = /"(?:[^"\\]+|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/g;

/**
 * Lay JSON out on lines. Its tokens are kept as they are, since parsing would round a long number and turn 395.0
 * into 395.
 */
function indented(text) {
  if (text.length < 100 || !/^\s*[{[]/.test(text)) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, 20))}`;
  const placed = (token) => {
    if (token === "{" || token === "[") return ((depth += 1), token + newLine());
    if (token === "}" || token === "]") return ((depth -= 1), newLine() + token);
    return token === "," ? token + newLine() : token === ":" ? ": " : token;
  };
  return text.match(JSON_TOKEN).map(placed).join("");
}

/** The place in an indented text that answers to a place in the original. The two differ only in their spacing. */
function placeIn(whole, original, place) {
  let left = original.slice(0, place).replace(/\s+/g, "").length;
  let found = 0;
  for (; left > 0; found += 1) if (/\S/.test(whole[found])) left -= 1;
  return found;
}

/** The text between two places, with the quote marked. */
function marked(text, quoted, from = 0, to = text.length) {
  const [start, end] = (quoted ?? [to, to]).map((place) => Math.min(place, to));
  const quote = end > start && html("mark", {}, text.slice(start, end));
  return [from > 0 && "… ", text.slice(from, start), quote, text.slice(end, to), to < text.length && " …"];
}

/** The part of a text that shows while it is folded, or null if little would be saved. */
function foldOf(text, quoted, scale) {
  const [characters, lines] = [FOLDED.characters * scale, FOLDED.lines * scale];
  const from = quoted && quoted[1] > characters ? Math.max(quoted[0] - 200, 0) : 0;
  const opening = text
    .slice(from, from + characters)
    .split("\n", lines)
    .join("\n")
    .trimEnd();
  const to = Math.max(from + opening.length, quoted ? Math.min(quoted[1] + 80, text.length) : 0);
  return text.length - (to - from) > 120 ? [from, to] : null;
}

/** `generous` is for a text that the reader came for, which is folded only when it is very long. */
function passage(text, { code = false, quoted = null, generous = false } = {}) {
  const body = html("div", { class: code ? "text code" : "text", dir: code ? "ltr" : "auto" });
  const fold = foldOf(text, quoted, generous ? 4 : 1);
  const toggle = fold && button("", () => node.setOpen(toggle.ariaExpanded !== "true", true), { class: "plain" });
  const node = html("div", { class: "passage" }, body, toggle);
  node.setOpen = (isOpen, follow) => {
    if (fold && !isOpen) show(body, marked(text, quoted, ...fold));
    else {
      const whole = code && (isOpen || generous) ? indented(text) : text;
      const moved = quoted &&
        whole !== text && [placeIn(whole, text, quoted[0] + 1) - 1, placeIn(whole, text, quoted[1])];
      show(body, marked(whole, moved || quoted));
    }
    if (!fold) return;
    toggle.ariaExpanded = String(isOpen);
    toggle.textContent = isOpen ? "Show less" : `Show all ${counted(text.length, "character")}`;
    if (follow && !isOpen) toggle.scrollIntoView({ block: "nearest" });
  };
  node.setOpen(false);
  return node;
}
