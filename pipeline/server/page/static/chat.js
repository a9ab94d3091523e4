// The chat: its messages, the composer, and the list of conversations.

import { streamChat } from "./api.js";
import { element, find, number } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import * as store from "./store.js";

let conversation; // {id, messages}; the id is in the address, so a reload comes back to it
let running = null; // {conversation, controller} while an answer streams

function keepScroll(change) {
  const scroller = find("#scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** Adds an assistant message to the page. The result draws it again after a change. */
function addAssistant(message) {
  const article = find("#assistant-message").content.firstElementChild.cloneNode(true);
  const markdown = new MarkdownView(find(".markdown", article), keepScroll);
  find(".regenerate", article).onclick = regenerate;
  find("#messages").append(article);
  return (finished) => {
    keepScroll(() => {
      article.ariaBusy = !finished;
      find("details", article).hidden = !message.reasoning;
      find("summary", article).textContent = finished || message.content ? "Reasoning" : "Thinking…";
      find(".reasoning", article).textContent = message.reasoning.trim();
      find(".error", article).textContent = message.error ?? "";
      find("footer span", article).textContent = message.summary ?? "";
    });
    if (message.content) markdown.show(message.content, finished);
  };
}

function showMessages() {
  find("#messages").replaceChildren();
  for (const message of conversation.messages) {
    if (message.role === "user")
      find("#messages").append(element("article", { className: "user" }, message.content));
    else addAssistant(message)(true);
  }
  find("#scroller").scrollTop = find("#scroller").scrollHeight;
}

function showHistory() {
  const items = store.listConversations().map(({ id, messages }) => {
    const title = messages[0].content.slice(0, 80);
    const link = element("a", { href: `#${id}`, ariaCurrent: id === conversation.id }, title);
    const remove = element("button", { ariaLabel: `Delete ${title}`, onclick: () => forget(id) }, "×");
    return element("li", {}, link, remove);
  });
  find("#conversations").replaceChildren(...items);
}

function forget(id) {
  if (!confirm("Delete this conversation?")) return;
  store.deleteConversation(id);
  if (id !== conversation.id) return showHistory();
  conversation.deleted = true;
  location.hash = "";
}

function open() {
  running?.controller.abort();
  const newId = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
  conversation = store.loadConversation(location.hash.slice(1)) ?? { id: newId, messages: [] };
  document.body.dataset.view = "chat";
  showMessages();
  showHistory();
}

function requestBody(messages) {
  const { system, ...sampling } = store.loadSettings();
  const turns = messages
    .filter(({ content, reasoning }) => content || reasoning)
    .map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning || undefined }));
  return { messages: [...(system ? [{ role: "system", content: system }] : []), ...turns], ...sampling };
}

function summarize({ completion_tokens: tokens }, seconds, finishReason) {
  const speed = tokens > 1 && seconds > 0 && `${number((tokens - 1) / seconds, 1)} tok/s`;
  const cut = finishReason === "length" && "cut off at the token limit";
  return [`${number(tokens)} tokens`, speed, cut].filter(Boolean).join(" · ");
}

function setRunning(value) {
  running = value;
  find("#send").hidden = Boolean(value);
  find("#stop").hidden = !value;
}

async function complete() {
  const target = conversation; // the user may open another one meanwhile
  const controller = new AbortController();
  const body = requestBody(target.messages);
  const message = { role: "assistant", content: "", reasoning: "" };
  showMessages();
  target.messages.push(message);
  store.saveConversation(target);
  history.replaceState(null, "", `#${target.id}`);
  showHistory();
  const draw = addAssistant(message);
  draw(false);
  setRunning({ conversation: target, controller });
  let firstToken, finishReason;
  try {
    for await (const { choices, usage } of streamChat(body, controller.signal)) {
      message.content += choices[0]?.delta.content ?? "";
      message.reasoning += choices[0]?.delta.reasoning_content ?? "";
      finishReason ??= choices[0]?.finish_reason;
      if (message.content || message.reasoning) firstToken ??= performance.now();
      if (usage) message.summary = summarize(usage, (performance.now() - firstToken) / 1000, finishReason);
      draw(false);
    }
  } catch (error) {
    if (controller.signal.aborted) message.summary = "Stopped";
    else message.error = error.message;
  }
  setRunning(null);
  draw(true);
  if (!target.deleted) store.saveConversation(target);
}

function regenerate() {
  if (running) return;
  conversation.messages.pop();
  complete();
}

function send(event) {
  event.preventDefault();
  const prompt = find("#prompt");
  if (running || !prompt.value.trim()) return;
  conversation.messages.push({ role: "user", content: prompt.value });
  prompt.value = "";
  fitPrompt();
  complete();
}

function fitPrompt() {
  const prompt = find("#prompt");
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

export function startChat() {
  find("#composer").onsubmit = send;
  find("#prompt").oninput = fitPrompt;
  find("#prompt").onkeydown = (event) =>
    event.key === "Enter" && !event.shiftKey && !event.isComposing ? send(event) : true;
  find("#stop").onclick = () => running?.controller.abort();
  find("#new-chat").onclick = () => {
    location.hash = "";
    document.body.dataset.view = "chat";
    find("#prompt").focus();
  };
  addEventListener("hashchange", open);
  addEventListener("storage", () => {
    // Another tab changed a conversation. Without its messages, the next save here would erase them.
    const stored = store.loadConversation(conversation.id);
    if (!running && stored?.messages.length >= conversation.messages.length) {
      conversation = stored;
      showMessages();
    }
    showHistory();
  });
  addEventListener("pagehide", () => running && store.saveConversation(running.conversation));
  open();
}
