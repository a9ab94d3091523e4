// Requests to the server that sent this page.

import { find } from "./dom.js";

const KEY = "strata.key"; // in sessionStorage, so that it is forgotten when the tab closes
let login = null;

/** A GET, or with a body a POST. It asks for the API key when the server wants one. */
export async function request(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
      body: body && JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    if (response.status !== 401) throw new Error((await response.json()).error.message);
    if (key === sessionStorage.getItem(KEY)) await (login ??= askForKey(key !== null));
  }
}

function askForKey(wasWrong) {
  const dialog = find("#login");
  const form = find("form", dialog);
  find("#login-note").textContent = wasWrong ? "That key was refused." : "It is kept until this tab closes.";
  dialog.onclose = () => login && !dialog.open && dialog.showModal(); // nothing works without the key
  dialog.showModal();
  return new Promise((resolve) => {
    form.onsubmit = () => {
      sessionStorage.setItem(KEY, form.elements.key.value);
      form.reset();
      login = null;
      resolve();
    };
  });
}

/** The chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const options = { stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", { ...body, ...options }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
