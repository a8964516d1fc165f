// Talks to the master. The session is kept in sessionStorage, which unlike a cookie is private to this port.

const SESSION = "evenhand.session";
// The master sends something on a stream every five seconds.
const TIMEOUT_MS = 20_000;

export class Refusal extends Error {
  constructor({ message, ...details }) {
    super(message);
    Object.assign(this, details);
  }
}

export const hasSession = () => sessionStorage.getItem(SESSION) !== null;
export const forgetSession = () => sessionStorage.removeItem(SESSION);

export async function signIn(credential) {
  sessionStorage.setItem(SESSION, (await send("POST", "session", credential)).session);
}

export const get = (path, query = {}, signal = undefined) => answer("GET", withQuery(path, query), undefined, signal);
export const send = (method, path, body) => answer(method, path, body);

// Yields each line of a stream until its end.
export async function* stream(path, query, signal) {
  const silence = new AbortController();
  let timer;
  const heard = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), TIMEOUT_MS);
  };
  try {
    heard();
    const response = await request("GET", withQuery(path, query), undefined, AbortSignal.any([signal, silence.signal]));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read().catch(away);
      if (done) away();
      heard();
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const row of lines.map((line) => JSON.parse(line))) {
        if (row.error) throw new Refusal(row.error);
        if (row.end) return;
        yield row;
      }
    }
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}

const withQuery = (path, query) => `${path}?${new URLSearchParams(query)}`;

async function answer(method, path, body, signal) {
  const signals = [AbortSignal.timeout(TIMEOUT_MS), ...(signal ? [signal] : [])];
  return (await request(method, path, body, AbortSignal.any(signals))).json().catch(away);
}

async function request(method, path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (hasSession()) headers.Authorization = `Bearer ${sessionStorage.getItem(SESSION)}`;
  const options = { method, headers, body: JSON.stringify(body), signal };
  const response = await fetch(`api/${path}`, options).catch(away);
  if (response.ok) return response;
  if (response.status === 413) throw new Refusal({ code: "invalid", message: "that is too long" });
  const { error } = await response.json().catch(away);
  throw error ? new Refusal(error) : away();
}

function away() {
  throw new Refusal({ code: "away", message: "the master does not answer" });
}
