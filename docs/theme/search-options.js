// Search takes a leading dash to mean "without", and fails on two, whatever its separator is.
// So an option such as --budget loses its dashes on the way to the worker that searches.
{
  const send = Worker.prototype.postMessage;

  Worker.prototype.postMessage = function (message, ...rest) {
    const isQuery = typeof message?.data === "string";
    const data = isQuery && message.data.replace(/(^|[\s"])-+/g, "$1");
    return send.call(this, isQuery ? { ...message, data } : message, ...rest);
  };
}
