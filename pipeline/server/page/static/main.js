import { startChat } from "./chat.js";
import { find } from "./dom.js";
import { startMonitor } from "./monitor.js";
import { loadSettings, saveSettings } from "./store.js";

function startSettings() {
  const form = find("#settings form");
  const fields = [...form.elements].filter(({ name }) => name);
  find("#open-settings").onclick = () => {
    const settings = loadSettings();
    for (const field of fields) field.value = settings[field.name] ?? "";
    find("#settings").showModal();
  };
  form.oninput = () => {
    const filled = fields.filter((field) => field.value && field.validity.valid);
    const value = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
    saveSettings(Object.fromEntries(filled.map((field) => [field.name, value(field)])));
  };
}

// A narrow screen shows one column at a time.
for (const button of find("#views").children) {
  button.onclick = () => (document.body.dataset.view = button.dataset.view);
}
startSettings();
startChat();
startMonitor();
