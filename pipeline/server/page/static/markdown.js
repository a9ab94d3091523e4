// Shows a growing markdown text. The server renders it, and escapes any HTML in it.

import { request } from "./api.js";
import { element, sleep } from "./dom.js";

const REDRAW_MS = 80;

export class MarkdownView {
  #settled = element("div");
  #last = element("div");
  #settledLines = 0;
  #wanted = null;
  #busy = false;

  /** `keepScroll` runs a change of the page, and keeps the end of the chat in view. */
  constructor(root, keepScroll) {
    root.replaceChildren(this.#settled, this.#last);
    this.keepScroll = keepScroll;
  }

  /** A finished text is rendered whole, since a link may be defined far from where it is used. */
  async show(text, finished) {
    this.#wanted = { text, finished };
    if (this.#busy) return;
    this.#busy = true;
    while (this.#wanted) {
      const wanted = this.#wanted;
      this.#wanted = null;
      await this.#draw(wanted);
      await sleep(REDRAW_MS);
    }
    this.#busy = false;
  }

  async #draw({ text, finished }) {
    const firstLine = finished ? 0 : this.#settledLines;
    const tail = text
      .split(/\r\n?|\n/)
      .slice(firstLine)
      .join("\n");
    const rendered = await request("page/markdown", { text: tail }).then(
      (reply) => reply.json(),
      () => null,
    );
    this.keepScroll(() => {
      if (finished) this.#settled.replaceChildren();
      if (!rendered) return this.#last.replaceChildren(element("p", { className: "plain" }, tail));
      this.#settled.insertAdjacentHTML("beforeend", rendered.settled);
      this.#settledLines = firstLine + rendered.settled_lines;
      this.#last.innerHTML = rendered.last;
    });
  }
}
