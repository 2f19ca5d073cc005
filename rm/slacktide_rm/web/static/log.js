// Follows a task's output, and keeps its end on the page.

import { h, printable } from "./dom.js";
import { Terminal } from "./terminal.js";

const KEPT_CHARACTERS = 200_000;
const STREAMS = { stdout: "Standard output", stderr: "Standard error" };
const CUT = "Only the end. For all, run slacktide logs";
// What is left of a line that was cut in two, if more follows it.
const BROKEN_LINE = /^[^\r\n]{0,1000}[\r\n](?=[^])/;

class Pane {
  shown = new Text();

  constructor(title) {
    this.text = h("pre", { tabindex: 0, role: "region", "aria-label": title });
    this.cut = h("span.quiet");
    this.element = h("div", h("div.row", h("h3", title), this.cut), this.text);
    this.clear();
  }

  clear() {
    Object.assign(this, { decoder: new TextDecoder(), terminal: new Terminal() });
  }

  // The stream goes to a file of the user's, whose end replaces what was shown before.
  showFile({ path, node, end, trouble }) {
    const fault = trouble ? `, which cannot be read: ${trouble}` : "";
    this.text.hidden = Boolean(trouble);
    if (end !== this.end) {
      this.end = end;
      this.clear();
      this.add(end, false);
    }
    this.cut.textContent = printable(`The end of ${path} on ${node}${fault}`);
  }

  add(base64, afterGap) {
    if (afterGap) this.clear();
    else if (!base64 && this.end === undefined) return;
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    const decoded = this.decoder.decode(bytes, { stream: true });
    this.terminal.write(afterGap ? decoded.replace(BROKEN_LINE, "") : decoded);
    const dropped = this.terminal.keep(KEPT_CHARACTERS);
    if (afterGap || dropped) this.cut.textContent = CUT;
    this.draw(dropped.length);
  }

  // Only what differs is replaced, so that a selection stays.
  draw(dropped) {
    const { text, shown } = this;
    const atEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 8;
    shown.deleteData(0, dropped);
    const [old, fresh] = [shown.data, printable(this.terminal.text)];
    if (old === fresh) return;
    let same = 0;
    while (same < old.length && old[same] === fresh[same]) same += 1;
    shown.replaceData(same, old.length - same, fresh.slice(same));
    if (!shown.isConnected) text.append(shown);
    if (atEnd) text.scrollTop = text.scrollHeight;
  }
}

export class Log {
  cursor = {};
  complete = false;
  // Of the request that is under way.
  signal = null;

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
      else pane.add(reply[stream], reply.skipped[stream] && !reply.lost);
    }
    // That a part is missing stays true.
    this.lost ||= reply.lost;
    if (reply.note || (!this.lost && (reply.stdout || reply.stderr))) this.note.textContent = printable(reply.note);
    this.cursor = reply.cursor;
    this.complete = reply.complete;
    return !reply.complete && reply.stdout.length + reply.stderr.length > 100_000;
  }
}
