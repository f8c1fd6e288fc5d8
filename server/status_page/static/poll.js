// Asks for /status once a second. With no answer, the status has only a `state` and the `reason`.

import { NoKey, request } from "./api.js";

const POLL_MS = 1000;
const TIMEOUT_SECONDS = 5;

export let status = { state: "connecting" };
const watchers = [];
let timer = null;
let newest = null; // the poll that counts: an older one may show the server as it was before a change

export const watch = (watcher) => watchers.push(watcher);

// Resolves once the page shows the server as it is now.
export async function refresh(mayAsk = status.state !== "key needed") {
  clearTimeout(timer);
  const mine = (newest = read(mayAsk).then((answer) => mine === newest && publish(answer)));
  for (let awaited; awaited !== newest; ) await (awaited = newest);
}

async function read(mayAsk) {
  try {
    return await request("GET", "status", { kind: "figures", seconds: TIMEOUT_SECONDS, mayAsk });
  } catch (error) {
    if (error instanceof NoKey)
      return { state: "key needed", reason: "This server shows its figures only to those with a key." };
    return { state: "unreachable", reason: `${error.message} The page keeps trying.` };
  }
}

function publish(answer) {
  status = answer;
  if (status.state !== "key needed") timer = setTimeout(poll, POLL_MS);
  for (const watcher of watchers) watcher(status);
}

function poll() {
  if (document.hidden) timer = setTimeout(poll, POLL_MS);
  else refresh();
}
