// Conversations and settings, kept in the browser. Each conversation has its own key, so that two tabs
// never overwrite each other's.

import { find } from "./dom.js";

const CONVERSATION = "strata.conversation.";
const SETTINGS = "strata.settings";

function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
    find("#notice").textContent = "";
  } catch {
    find("#notice").textContent =
      "This is not saved: the browser's storage is full. Delete an old conversation.";
  }
}

export const loadConversation = (id) => JSON.parse(localStorage.getItem(CONVERSATION + id));
export const deleteConversation = (id) => localStorage.removeItem(CONVERSATION + id);

export function saveConversation(conversation) {
  write(CONVERSATION + conversation.id, { ...conversation, updated: Date.now() });
}

/** The newest first. */
export function listConversations() {
  return Object.keys(localStorage)
    .filter((key) => key.startsWith(CONVERSATION))
    .map((key) => JSON.parse(localStorage.getItem(key)))
    .sort((a, b) => b.updated - a.updated);
}

export const loadSettings = () => JSON.parse(localStorage.getItem(SETTINGS)) ?? {};
export const saveSettings = (settings) => write(SETTINGS, settings);
