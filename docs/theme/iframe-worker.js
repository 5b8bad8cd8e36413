// Search runs in a Worker, which a page opened from a disk may not start. A hidden frame stands in.
// With "iframe-worker" in this file's name, the theme does not fetch its own stand-in from a CDN.
if (location.protocol === "file:") {
  const deliver = (target, data) => target.dispatchEvent(new MessageEvent("message", { data }));

  window.Worker = class extends EventTarget {
    constructor(address) {
      super();
      const frame = document.createElement("iframe");
      frame.hidden = true;
      frame.srcdoc = `<script src="${new URL(address, location)}"></script>`;
      this.scope = new Promise((resolve) => {
        frame.onload = () => {
          frame.contentWindow.postMessage = (data) => deliver(this, data);
          resolve(frame.contentWindow);
        };
      });
      document.body.append(frame);
    }

    async postMessage(data) {
      deliver(await this.scope, data);
    }
  };
}
