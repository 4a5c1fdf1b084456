// Controls that each hold one setting of the view. They are built once, so they keep the focus and what is being typed.

import { dropping, go, record, view } from "address.js";
import { clamp, count, html } from "dom.js";

/** Returns a function that sets a control's setting to its value, and drops the settings that are named in `dropped`. */
export const setter = (dropped = []) => ({ target }) => go({ ...dropping(dropped), [target.name]: target.value });

/** Returns a menu. `options` are pairs of a value and its text. The first is shown while the view has no such setting. */
export function menu(name, label, options, onchange = setter()) {
  return html("select", { name, "aria-label": label, onchange }, options.map(([value, text]) => new Option(text, value)));
}

export const labelled = (control) => html("label", {}, control.ariaLabel, control);

/** Makes some controls show the view. A setting that its control cannot hold means nothing, so the address loses it. */
export function showSettings(...controls) {
  for (const control of controls) {
    const setting = view()[control.name] ?? "";
    const isBeingTyped = control.matches("input:focus") && control.dataset.setting === setting;
    if (isBeingTyped) continue;
    control.value = setting;
    control.dataset.setting = control.value;
    if (control.value !== setting) record({ [control.name]: null });
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
}

/** Returns the `element` with the buttons that turn pages, and `pageOf(items)`, which returns the items of the view's page. */
export function pager(name, perPage) {
  const [previous, next] = ["Previous", "Next"].map((text) => html("button", { name, onclick: setter() }, text));
  const status = html("span", {});
  const element = html("div", { class: "pager" }, previous, status, next);

  function pageOf(items) {
    const pages = Math.max(1, Math.ceil(items.length / perPage));
    const page = clamp(Math.floor(view()[name]) || 1, 1, pages);
    record({ [name]: page > 1 ? page : null });
    Object.assign(previous, { value: page - 1, disabled: page === 1 });
    Object.assign(next, { value: page + 1, disabled: page === pages });
    status.textContent = `Page ${count(page)} of ${count(pages)}`;
    element.hidden = pages === 1;
    return items.slice((page - 1) * perPage, page * perPage);
  }
  return { element, pageOf };
}
