// The only ways in which text gets into the page, none of which reads it as HTML, and numbers out of it.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export const header = (text, scope) => Object.assign(element("th", "", text), { scope });

// A sentence from the server, as a list item. Its flags are set as code, which never breaks at a hyphen.
export function listItem(text) {
  const pieces = text.replaceAll("`", "").split(/(\B--?[a-z][\w-]*)/);
  return element("li", "", ...pieces.map((piece, index) => (index % 2 ? element("code", "", piece) : piece)));
}

// Leaves the same text alone, so that a selection survives and a screen reader says it once.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// Wraps `draw` so that it runs only when its arguments have changed.
export function onChange(draw) {
  let last;
  return (...values) => {
    const now = JSON.stringify(values);
    if (now !== last) draw(...values);
    last = now;
  };
}

// The fields are text fields: a browser's number field drops a decimal comma, and makes 255 of "25,5".
const typedIn = (field) => field.value.normalize("NFKC").trim();

const refusal = (field, rule) =>
  new Error(`${field.labels[0].textContent.trim()}: “${typedIn(field)}” is not ${rule}.`);

// "1,024" is a thousand to some and one to others, so a size takes no separator.
export function readSize(field) {
  if (/^\d{1,9}$/.test(typedIn(field))) return Number(typedIn(field));
  throw refusal(field, "a whole number of MiB. Type up to nine digits, with no comma or point");
}

export function readShare(field) {
  const text = typedIn(field).replace(",", ".");
  if (/^(\d+\.?\d*|\.\d+)$/.test(text) && Number(text) <= 1) return Number(text);
  throw refusal(field, "a number from 0 to 1, such as 0.5 or 0,5");
}
