// Requests to the server, and the keys for them. A key is asked for when needed, and lives in memory only.

import { $, setText } from "./dom.js";
import { leaving, model } from "./model.js";

const KEY_NAMES = { admin: "Admin key", api: "API key", figures: "Admin key, or the server's one API key" };
const given = new Set(); // one key may open several kinds of route, so each is tried before another is asked for
const accepted = new Map(); // by kind of route
let asking = Promise.resolve(); // there is one dialog, so questions take turns

export class NoKey extends Error {}

// Resolves with the reply's JSON, or with the reply itself for a `stream`. An error's message is fit to show.
export async function request(method, path, { kind, mayAsk = true, ...options }) {
  if (model) path += `?${new URLSearchParams({ model })}`;
  const left = leaving();
  const refused = new Set();
  const untried = () => [...given].findLast((key) => !refused.has(key));
  let key = accepted.get(kind);
  let meant = Boolean(key); // it was typed for this kind of route, or has worked there
  for (;;) {
    const answer = key || kind !== "admin" ? await send(method, path, key, options) : { status: 401 };
    if (answer.status !== 401) {
      accepted.set(kind, key);
      left.throwIfAborted(); // the answer is of another model than the page now shows
      if (answer.ok) return answer.content;
      throw new Error(answer.content?.error?.message ?? `The server answered with status ${answer.status}.`);
    }
    refused.add(key);
    if ((key = untried())) continue;
    if (!mayAsk || left.aborted) throw new NoKey();
    key = await (asking = asking.then(() => untried() ?? showDialog(kind, meant)));
    if (!key) throw new NoKey();
    meant = true;
  }
}

// The time limit covers the body too, and leaves out the time that a person takes to type a key.
async function send(method, path, key, { body, seconds, signal, stream }) {
  const late = new AbortController();
  const timer = seconds && setTimeout(() => late.abort(), 1000 * seconds);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  let reply, text;
  try {
    reply = await fetch(path, { method, headers, signal: signal ?? late.signal, body: JSON.stringify(body) });
    if (reply.ok && stream) return { ok: true, content: reply };
    text = await reply.text();
  } catch {
    throw new Error(
      late.signal.aborted
        ? `The server did not answer within ${seconds} seconds.`
        : "The server could not be reached.",
    );
  } finally {
    clearTimeout(timer);
  }
  try {
    return { ok: reply.ok, status: reply.status, content: JSON.parse(text) };
  } catch {
    if (reply.ok) throw new Error("Something other than expertd answered, perhaps a proxy.");
    return { status: reply.status };
  }
}

async function showDialog(kind, refused) {
  const dialog = $("key-dialog");
  setText($("key-name"), KEY_NAMES[kind]);
  setText($("key-refused"), refused ? "The server refused that key." : "");
  $("key-place").hidden = kind === "api";
  $("api-key-place").hidden = kind === "admin";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  const key = dialog.returnValue === "use" && $("key").value.trim();
  $("key").value = "";
  if (key) given.add(key);
  return key;
}

// The second half of a double click lands on the backdrop, and would take the focus from the field.
$("key-dialog").addEventListener("mousedown", (event) => {
  if (event.detail > 1 && event.target === event.currentTarget) event.preventDefault();
});
