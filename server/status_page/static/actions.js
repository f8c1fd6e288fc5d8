// What a button starts: it runs once at a time, and its message stays only for as long as it is true.

import { NoKey, request } from "./api.js";
import { setText } from "./dom.js";
import { leaving, onLeave } from "./model.js";
import { refresh, status, watch } from "./poll.js";
import { settingsText } from "./words.js";

const UNKNOWN = Symbol("whether a message is still true, while the server does not answer");
const ADMIN_SECONDS = 120; // a change may wait for the engine to wake

export const admin = (method, path, body) =>
  request(method, `admin/${path}`, { kind: "admin", body, seconds: ADMIN_SECONDS });

// A failure's reason may no longer hold once any of this has changed.
const situation = ({ model, state, settled, jobs }) =>
  JSON.stringify([model, state, settled && settingsText(settled), jobs?.[0]?.id, jobs?.[0]?.finished_at]);

export class Action {
  #busy = false;
  #message;
  #buttons;
  #available = true;
  #describe = null; // gives the message for a status, or nothing once it has stopped being true

  constructor(message, ...buttons) {
    [this.#message, this.#buttons] = [message, buttons];
    watch(() => this.#update());
    onLeave(() => {
      this.#setBusy(false);
      this.clear();
    });
  }

  set available(available) {
    this.#available = available;
    this.#markButtons();
  }

  // `work` may return a message, or a function that gives one for each status.
  async run(work) {
    if (this.#busy || !this.#available) return;
    const left = leaving();
    this.#setBusy(true);
    this.clear();
    let outcome, failure;
    try {
      outcome = await work();
    } catch (error) {
      if (!(error instanceof NoKey)) failure = error.message; // whoever cancels the dialog knows why
    }
    if (left.aborted) return;
    this.say(failure ?? (typeof outcome === "string" ? outcome : ""), Boolean(failure));
    await refresh();
    if (left.aborted) return;
    const then = situation(status);
    if (failure) this.#describe = (now) => situation(now) === then && failure;
    if (typeof outcome === "function") this.#describe = (now) => (now.model ? outcome(now) : UNKNOWN);
    this.#update();
    this.#setBusy(false);
  }

  say(text, failed = false) {
    this.#describe = null;
    this.#message.classList.toggle("failed", failed);
    setText(this.#message, text);
  }

  clear() {
    this.say("");
  }

  #update() {
    if (!this.#describe) return;
    const text = this.#describe(status);
    if (text === UNKNOWN) return;
    if (text) setText(this.#message, text);
    else this.clear();
  }

  #setBusy(busy) {
    this.#busy = busy;
    this.#markButtons();
  }

  // Unlike `disabled`, this lets a button keep the keyboard's focus.
  #markButtons() {
    for (const button of this.#buttons) button.ariaDisabled = this.#busy || !this.#available;
  }
}

// By the second half of a double click, the first may have ended, or put another button under the pointer.
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreSecondClick, { capture: true });
