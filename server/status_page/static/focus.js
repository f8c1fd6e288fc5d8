// A browser drops the keyboard's focus when its holder is hidden or disabled. Here it goes to the element
// that the holder names in `data-heir`, or else to the server's state, which says why things went.

import { $ } from "./dom.js";

const isUsable = (target) => target.checkVisibility() && !target.matches(":disabled");

let dropped = null; // `hidden` takes the focus from its own element at once

addEventListener("focusout", ({ target }) => (dropped = isUsable(target) ? null : target));

function keepFocus() {
  const holder = document.activeElement === document.body ? dropped : document.activeElement;
  dropped = null;
  if (!holder || isUsable(holder)) return;
  const heir = $(holder.dataset.heir);
  (heir && isUsable(heir) ? heir : $("state")).focus({ preventScroll: true });
}

// An observer runs before the next frame, which is when the browser drops it in the other cases.
new MutationObserver(keepFocus).observe(document.body, {
  subtree: true,
  attributeFilter: ["hidden", "disabled", "class", "open"],
});
