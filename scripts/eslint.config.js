// The dashboard's page: ES modules in a browser, with no build step.
import js from "@eslint/js";
import globals from "globals";

const message = "Text from MQTT or from users must stay text; build elements and set textContent.";
const markupProperties = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default [
  js.configs.recommended,
  {
    languageOptions: { sourceType: "module", globals: globals.browser },
    rules: {
      eqeqeq: ["error", "smart"],
      "no-eval": "error",
      "no-implied-eval": "error",
      "no-restricted-properties": ["error", ...markupProperties.map((property) => ({ property, message }))],
      "no-var": "error",
      "prefer-const": "error",
    },
  },
];
