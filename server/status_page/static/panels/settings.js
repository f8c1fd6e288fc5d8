// The form for the cache's settings. Each field follows the server unless the operator has changed it.

import { Action, admin } from "../actions.js";
import { $, onChange, readShare, readSize, setText } from "../dom.js";
import { onLeave } from "../model.js";
import { VALUE, sameSettings, settingsText } from "../words.js";

const FIELDS = {
  size_mib: { field: $("size"), read: readSize },
  policy: { field: $("policy"), read: (field) => field.value },
  cpu_share: { field: $("share"), read: readShare },
};

const action = new Action($("settings-result"), $("set"));
const onServer = { size_mib: "", policy: "", cpu_share: "" }; // as the fields show them

const isEdited = (name) => FIELDS[name].field.value.trim() !== onServer[name];
const edited = () => Object.keys(FIELDS).filter(isEdited);

// The fields never show a trial's values, which are gone in a moment.
export function showSettings({ cache, settled, policies }) {
  listPolicies(policies);
  take(settled);
  setText(
    $("trial-note"),
    cache?.on_trial
      ? `A tuning job is trying ${settingsText(cache)}. The fields show your own settings, and Set ends the job.`
      : "",
  );
}

const listPolicies = onChange((policies) => {
  $("policy").replaceChildren(...policies.map((name) => new Option(name)));
  $("policy").value = onServer.policy; // the browser's choice of the first would pass for an edit
});

function take(settings) {
  const following = Object.keys(FIELDS).filter((name) => !isEdited(name));
  for (const name in FIELDS) onServer[name] = String(settings?.[name] ?? "");
  follow(following);
}

function discardEdits() {
  action.clear();
  follow(Object.keys(FIELDS));
}

function follow(names) {
  for (const name of names) {
    if (isEdited(name)) FIELDS[name].field.value = onServer[name];
  }
  const automatic = $("policy").value === VALUE;
  if (automatic) $("share").value = onServer.cpu_share;
  $("share").disabled = automatic;
  $("share-note").hidden = !automatic;
  for (const [name, { field }] of Object.entries(FIELDS)) field.classList.toggle("edited", isEdited(name));
  $("edits").hidden = !edited().length;
}

// Only what was edited is sent: the rest may be someone else's, and autotune leaves alone what is set by hand.
async function set() {
  const typed = edited().map((name) => [name, FIELDS[name].field.value]);
  if (!typed.length) {
    const before = JSON.stringify(onServer);
    return () => JSON.stringify(onServer) === before && "No field was changed, so nothing was sent.";
  }
  const changes = typed.map(([name]) => [name, FIELDS[name].read(FIELDS[name].field)]);
  const made = await admin("PATCH", "cache", Object.fromEntries(changes));
  take(made);
  follow(typed.filter(([name, text]) => FIELDS[name].field.value === text).map(([name]) => name));
  return ({ settled }) => settled && sameSettings(settled, made) && `Set to ${settingsText(made)}.`;
}

$("settings").addEventListener("input", () => {
  action.clear();
  follow([]);
});

$("settings").addEventListener("submit", (event) => {
  event.preventDefault();
  action.run(set);
});

$("discard").addEventListener("click", discardEdits);
onLeave(discardEdits);
