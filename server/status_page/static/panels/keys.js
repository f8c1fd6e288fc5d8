// Who uses the server: a row for each name in the key file, over all models.

import { $, element, header, onChange } from "../dom.js";

const COLUMNS = {
  requests_running: "Running",
  requests_waiting: "Waiting",
  requests: "Ended",
  request_errors: "Refused or cut short",
  prompt_tokens: "Prompt tokens",
  generation_tokens: "Generated tokens",
};

export const showKeys = onChange((keys) => {
  const cells = (key) => Object.keys(COLUMNS).map((figure) => element("td", "", key[figure].toLocaleString("en")));
  $("keys-card").hidden = !keys.length;
  $("keys").replaceChildren(
    element("tr", "", ...["Key", ...Object.values(COLUMNS)].map((text) => header(text, "col"))),
    ...keys.map((key) => element("tr", "", header(key.key, "row"), ...cells(key))),
  );
});
