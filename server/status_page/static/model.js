// Which of the server's models the page is about. Whatever is under way ends its business with the page
// when that changes, so that no late answer lands under another model's name.

export let model = null; // the name that requests give, where the server has several
let stay = new AbortController();
const listeners = [];

// A signal that is aborted when the page turns to another model.
export const leaving = () => stay.signal;

export const onLeave = (listener) => listeners.push(listener);

// The same model, by the name that the server gives it.
export const keepTo = (name) => (model = name);

export function turnTo(name) {
  stay.abort();
  [model, stay] = [name, new AbortController()];
  for (const listener of listeners) listener();
}
