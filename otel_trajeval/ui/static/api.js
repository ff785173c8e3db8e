// Talking to the server. The token comes in the address's fragment, which no server sees, and is then kept in this
// browser.

/** What the server says of itself and its store. main.js keeps it up to date. */
const server = {};

/** The store's path, as a shell needs it. An export does not give it away. */
function storeArgument() {
  const path = server.store || "STORE";
  return /^[\w./:-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`;
}

/** What this browser remembers. Where storage is forbidden, it lasts as long as the page. */
const memory = (() => {
  try {
    return localStorage ?? {};
  } catch {
    return {};
  }
})();

/** Keep the token that is in the address, and put the `next` address in its place. */
function takeToken(next) {
  const [, token] = location.hash.match(/^#token=(.+)/) ?? [];
  if (!token) return;
  memory.trajevalToken = new URLSearchParams(`token=${token.replaceAll("+", "%2B")}`).get("token");
  rewrite(next);
}

/** Throws an error with a sentence to show, the `status`, and the server's `answer`. */
async function request(path, options = {}) {
  if (!/^[ -~]+$/.test(memory.trajevalToken ?? ""))
    throw Object.assign(new Error("The page needs its token."), { status: 401 });
  const headers = { Authorization: `Bearer ${memory.trajevalToken}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server could not be reached.");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw Object.assign(new Error(answer.error ?? `The server answered ${response.status}.`), {
    status: response.status,
    answer,
  });
}

const get = async (what, params = {}) =>
  EXPORT ? exported[what](params) : (await request(`${what}?${queryOf(params)}`)).json();
const send = (what, body) => request(what, { method: "POST", body: JSON.stringify(body) });
const post = async (what, body) => (await send(what, body)).json();
