// Follows a task's output, and keeps its end on the page.

import { h, printable } from "./dom.js";

const KEPT_CHARACTERS = 200_000;
const COLOURS = /\x1b\[[0-9;]*m/g;
const STREAMS = { stdout: "Standard output", stderr: "Standard error" };

class Pane {
  decoder = new TextDecoder();
  length = 0;

  constructor(title) {
    this.text = h("pre", { tabindex: 0, role: "region", "aria-label": title });
    this.cut = h("span.quiet");
    this.element = h("div", h("div.row", h("h3", title), this.cut), this.text);
  }

  // The stream goes to a file of the user's, whose end replaces what was shown before.
  showFile({ path, node, end, trouble }) {
    const fault = trouble ? `, which cannot be read: ${trouble}` : "";
    this.cut.textContent = printable(`The end of ${path} on ${node}${fault}`);
    this.text.hidden = Boolean(trouble);
    if (end === this.end) return;
    Object.assign(this, { end, length: 0, decoder: new TextDecoder() });
    this.text.replaceChildren();
    this.add(end);
  }

  add(base64) {
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    const decoded = this.decoder.decode(bytes, { stream: true });
    const piece = printable(decoded.replace(COLOURS, "").replace(/\r\n?/g, "\n"));
    if (!piece) return;
    const { text } = this;
    const atEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 8;
    text.append(piece);
    this.length += piece.length;
    while (this.length > KEPT_CHARACTERS) {
      const dropped = Math.min(text.firstChild.length, this.length - KEPT_CHARACTERS);
      text.firstChild.deleteData(0, dropped);
      if (!text.firstChild.length) text.firstChild.remove();
      this.length -= dropped;
      this.cut.textContent = "Only the end. For all, run slacktide logs";
    }
    if (atEnd) text.scrollTop = text.scrollHeight;
  }
}

export class Log {
  cursor = {};
  complete = false;

  constructor(element) {
    this.element = element;
    this.begin();
  }

  begin() {
    this.panes = Object.entries(STREAMS).map(([stream, title]) => [stream, new Pane(title)]);
    this.note = h("p.warn");
    this.lost = false;
    this.element.replaceChildren(...this.panes.map(([, pane]) => pane.element), this.note);
  }

  // Returns whether more may be waiting.
  take(reply) {
    if (this.cursor.of && reply.cursor.of !== this.cursor.of) this.begin();
    for (const [stream, pane] of this.panes) {
      if (reply.files[stream]) pane.showFile(reply.files[stream]);
      else pane.add(reply[stream]);
    }
    // That a part is missing stays true.
    this.lost ||= reply.lost;
    if (reply.note || (!this.lost && (reply.stdout || reply.stderr))) this.note.textContent = printable(reply.note);
    this.cursor = reply.cursor;
    this.complete = reply.complete;
    return reply.stdout.length + reply.stderr.length > 100_000;
  }
}
