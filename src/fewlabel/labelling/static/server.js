// Requests, one at a time, so that an undo cannot overtake its answer.

let turn = Promise.resolve();

export function inTurn(work) {
  const result = turn.then(work);
  turn = result.catch(() => {}); // its caller gets the error
  return result;
}

export async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" } };
  const response = await fetch(path, body && { ...post, body: JSON.stringify(body) }).catch(() => null);
  if (response?.ok) return response.json();
  const explained = await response?.json().catch(() => null);
  throw new Error(explained?.error ?? "fewlabel has stopped. Run it again, and open its new address.");
}
