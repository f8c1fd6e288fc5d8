// The prompt box. It is there to make traffic, so it keeps no conversation.

import { Action } from "../actions.js";
import { request } from "../api.js";
import { $, element, setText } from "../dom.js";
import { leaving, onLeave } from "../model.js";
import { number } from "../words.js";

const MAX_TOKENS = 256;
const BROKEN = "The connection to the server was lost before the reply ended.";

const action = new Action($("chat-result"), $("send"));
let running = null; // the reply's AbortController

$("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  action.run(chat);
});

$("stop").addEventListener("click", () => running.abort());

$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) $("chat").requestSubmit();
});

onLeave(() => setText($("reply"), ""));

async function chat() {
  const body = {
    messages: [{ role: "user", content: $("prompt").value }],
    max_tokens: MAX_TOKENS,
    stream: true,
    return_progress: true,
  };
  running = new AbortController();
  const signal = AbortSignal.any([running.signal, leaving()]);
  $("stop").hidden = false;
  setText($("reply"), "");
  action.say("Waiting for the model…");
  if (matchMedia("(pointer: coarse)").matches) $("prompt").blur(); // the keyboard would cover the reply
  bringIntoView();
  try {
    const reply = await request("POST", "v1/chat/completions", { kind: "api", body, signal, stream: true });
    return await read(reply, signal);
  } catch (error) {
    if ($("reply").textContent) markCut(signal.aborted ? "you stopped it" : "the reply failed");
    if (signal.aborted) return "Stopped.";
    throw error;
  } finally {
    $("stop").hidden = $("prefill").hidden = true;
  }
}

async function read(reply, signal) {
  let timings, reason;
  for await (const chunk of chunks(reply)) {
    signal.throwIfAborted(); // chunks that had already arrived outlive the request
    if (chunk.error) throw new Error(chunk.error.message);
    if (chunk.prompt_progress) showProgress(chunk.prompt_progress);
    const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
    const text = (delta.reasoning_content ?? "") + (delta.content ?? "");
    if (text) write(text);
    reason = finish_reason ?? reason;
    timings = chunk.timings ?? timings;
  }
  if (!timings) throw new Error(BROKEN);
  if (reason === "length") {
    const full = timings.predicted_n < MAX_TOKENS;
    markCut(full ? "the context is full" : `this page asks for at most ${MAX_TOKENS} tokens`);
  }
  return `${timings.predicted_n} tokens, at ${number(timings.predicted_per_second)} a second.`;
}

function showProgress({ processed, total }) {
  Object.assign($("prefill"), { max: total, value: processed, hidden: processed === total });
  action.say(processed < total ? `Reading the prompt: ${processed} of ${total} tokens…` : "Writing…");
}

const bringIntoView = () => $("reply").scrollIntoView({ block: "nearest" });

const markCut = (why) => write(element("span", "cut", `Cut off here: ${why}.`));

function write(piece) {
  const reply = $("reply");
  if (!reply.hasChildNodes()) bringIntoView(); // what is above it may have grown since the prompt was sent
  const atEnd = reply.scrollHeight - reply.scrollTop - reply.clientHeight < 8;
  reply.append(piece);
  if (atEnd) reply.scrollTop = reply.scrollHeight;
}

async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => Promise.reject(new Error(BROKEN)));
  let partial = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (partial + read.value).split("\n");
    partial = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
