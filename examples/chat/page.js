// The conversation on screen. The address may choose, as in ?dtype=q4f16&device=webgpu.

const query = new URLSearchParams(location.search);
const dtype = query.get("dtype") ?? "q4";
const device = query.get("device") ?? "wasm";

const worker = new Worker("worker.js", { type: "module" });
const [status, log, form, controls] = ["[role=status]", "[role=log]", "form", "fieldset"].map(
  (selector) => document.querySelector(selector),
);
const history = [];

function ask(request, onText) {
  return new Promise((resolve, reject) => {
    worker.onerror = () => reject(new Error("worker.js did not load. Was npm install run?"));
    worker.onmessage = ({ data }) => {
      if ("text" in data) onText(data.text);
      else if ("error" in data) reject(new Error(data.error));
      else resolve(data.result);
    };
    worker.postMessage(request);
  });
}

function show(role, text) {
  const bubble = Object.assign(document.createElement("p"), { className: role, textContent: text });
  return log.appendChild(bubble);
}

function ready(text) {
  status.textContent = text;
  controls.disabled = false;
  form.elements.message.focus();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const question = { role: "user", content: form.elements.message.value };
  form.reset();
  controls.disabled = true;
  status.textContent = "Answering…";
  show("user", question.content);
  const bubble = show("assistant", "");
  try {
    const { tokens, cut } = await ask({ kind: "answer", messages: [...history, question] }, (text) => {
      bubble.append(text);
      bubble.scrollIntoView({ block: "end" });
    });
    history.push(question, { role: "assistant", content: bubble.textContent });
    ready(cut ? `Stopped at the limit of ${tokens} tokens.` : `Answered in ${tokens} tokens.`);
  } catch (error) {
    ready(`That turn failed: ${error.message}`);
  }
};

try {
  await ask({ kind: "load", dtype, device });
  ready(`Ready: ${dtype} on ${device}.`);
} catch (error) {
  status.textContent = `Cannot load ${dtype} on ${device}: ${error.message}`;
}
