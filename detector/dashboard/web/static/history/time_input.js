// <time-input>: a form field for a date and an optional time of day. Its value is Unix seconds, or "".
// A datetime-local input has no value until both are complete, and cannot select the second of two equal times.

import { createElement } from "../dom.js";
import { formatUtcOffset } from "../formatters.js";
import { ApiError } from "../http_client.js";
import { findUnixTimes, getDayStartS, toWallTimeS } from "../local_time.js";

const DATE_RANGE = { min: "1970-01-02", max: "2199-12-31" };
const MAX_UNIX_S = Date.parse(DATE_RANGE.max) / 1000;

// The attribute `data-end` makes a date without a time mean the end of that day, and not its start.
class TimeInput extends HTMLElement {
  static formAssociated = true;
  #internals = this.attachInternals();
  #label = this.dataset.label;
  #dayOffset = "end" in this.dataset ? 1 : 0;
  #date = createElement("input", { type: "date", "aria-label": `${this.#label}, date`, ...DATE_RANGE });
  #time = createElement("input", { type: "time", "aria-label": `${this.#label}, time` });
  #offset = createElement("select", { "aria-label": `${this.#label}, UTC offset`, hidden: "" });
  #value = "";
  #fieldState = "";
  errorMessage = "";

  connectedCallback() {
    this.replaceChildren(createElement("span", {}, this.#label), this.#date, this.#time, this.#offset);
    this.#fieldState = this.#getFieldState();
    // An incomplete date or time fires no input event.
    for (const field of [this.#date, this.#time, this.#offset])
      field.oninput = field.onkeyup = field.onblur = (event) => this.#handleEdit(event);
  }

  formResetCallback() {
    this.value = "";
  }

  get hasTime() {
    return this.#time.value !== "";
  }

  get value() {
    return this.#value;
  }

  // Retains `value` exactly until the next edit, although the fields show only minutes.
  set value(value) {
    const unixS = value === "" ? NaN : Number(value);
    const isValid = Math.abs(unixS) <= MAX_UNIX_S;
    const isMidnight = isValid && unixS === getDayStartS(unixS);
    const shownS = isMidnight ? getDayStartS(unixS, -this.#dayOffset) : Math.floor(unixS / 60) * 60;
    const text = isValid ? new Date(toWallTimeS(shownS) * 1000).toISOString() : "";
    this.#date.value = text.slice(0, 10);
    this.#time.value = isMidnight ? "" : text.slice(11, 16);
    this.#offset.selectedIndex = Math.max(this.#renderOffsets().indexOf(shownS), 0);
    if (isValid || value === "") this.#commit(String(value), "");
    else this.#commit("", `is "${value}" in the address, which is not Unix seconds; enter a date`);
  }

  #getFieldState() {
    return JSON.stringify([this.#date, this.#time, this.#offset].map((field) => [field.value, field.validity.valid]));
  }

  // Returns the Unix times that the date and the time can mean, and offers the choice if there are two.
  #renderOffsets() {
    const timesS = findUnixTimes(Date.parse(`${this.#date.value}T${this.#time.value}Z`) / 1000);
    const labels = timesS.length > 1 ? timesS.map(formatUtcOffset) : [];
    if (labels.join("") !== this.#offset.textContent)
      this.#offset.replaceChildren(...labels.map((label) => createElement("option", {}, label)));
    this.#offset.hidden = !labels.length;
    return timesS;
  }

  #findError() {
    if (!this.#date.validity.valid) return "has an incomplete or impossible date; correct it, or clear it";
    if (!this.#time.validity.valid) return "has an incomplete time; complete it, or clear it";
    return this.hasTime && !this.#date.value ? "has a time and no date; enter the date too" : "";
  }

  #handleEdit(event) {
    if (event.type === "input") event.stopPropagation(); // replaced by the event below
    if (this.#getFieldState() === this.#fieldState) return;
    const error = this.#findError();
    const timesS = this.#renderOffsets();
    const localS = new Date(`${this.#date.value}T${this.#time.value || "12:00"}`) / 1000;
    const unixS = this.hasTime ? (timesS[this.#offset.selectedIndex] ?? localS) : getDayStartS(localS, this.#dayOffset);
    this.#commit(error || !this.#date.value ? "" : String(unixS), error);
    this.dispatchEvent(new Event("input", { bubbles: true }));
  }

  #commit(value, error) {
    this.#value = value;
    this.#internals.setFormValue(value);
    this.#fieldState = this.#getFieldState();
    this.errorMessage = error && `${this.#label} ${error}`;
    this.classList.toggle("invalid", Boolean(error));
  }
}

customElements.define("time-input", TimeInput);

// Throws the error of the first invalid time input in `form`, so that a loader reports it as it does a server's.
export function checkTimeInputs(form) {
  const invalidInput = form.querySelector("time-input.invalid");
  if (invalidInput) throw new ApiError(invalidInput.errorMessage);
}
