// The links to a server's several models, and why one of them did not load.

import { Action, admin } from "../actions.js";
import { $, element, onChange } from "../dom.js";
import { model, turnTo } from "../model.js";
import { refresh } from "../poll.js";

const explain = new Action($("cause"), $("show-cause"));
let listed = [];

export function showModels({ models, failed_to_load }) {
  listed = models ?? listed; // with no answer, the links still lead on
  drawLinks(model, listed);
  $("show-cause").hidden = !failed_to_load;
}

const drawLinks = onChange((shown, models) => {
  const focused = $("models").querySelector(":focus");
  const links = models.map(({ name, state }) => {
    const link = element("a", "", name, " ", element("small", "quiet", state));
    link.href = `?${new URLSearchParams({ model: name })}`;
    link.addEventListener("click", followLink);
    if (name === shown) link.setAttribute("aria-current", "page");
    return link;
  });
  $("models").replaceChildren(...links);
  $("models").hidden = !links.length;
  if (focused) (links.find((link) => link.href === focused.href) ?? $("state")).focus({ preventScroll: true });
});

// Loading the page anew would forget the keys.
function followLink(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", event.currentTarget.href);
  followAddress();
}

export function followAddress() {
  const name = new URLSearchParams(location.search).get("model");
  if (name !== model) turnTo(name);
  refresh();
}

addEventListener("popstate", followAddress);

// The cause may name files, so it takes the admin key.
$("show-cause").addEventListener("click", () =>
  explain.run(async () => {
    const { cause } = await admin("GET", "status/failure");
    return ({ failed_to_load }) => failed_to_load && cause;
  }),
);
