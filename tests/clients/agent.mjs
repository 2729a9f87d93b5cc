// One streamed tool conversation by Vercel's SDK.
import { createRequire } from "node:module";

const load = (name) => import(createRequire(`${process.env.CLIENTS}/`).resolve(name));
const [{ openai }, { jsonSchema, stepCountIs, streamText, tool }] = await Promise.all(["@ai-sdk/openai", "ai"].map(load));
const inputSchema = jsonSchema({ type: "object", properties: { key: { type: "string" } }, required: ["key"] });
const result = streamText({
  model: openai("gpt-6.3-astra"),
  system: "Help.",
  prompt: process.argv[2],
  tools: { lookup: tool({ description: "Looks up a key.", inputSchema, execute: ({ key }) => `value-of-${key}` }) },
  stopWhen: stepCountIs(5),
  onError: ({ error }) => {
    throw error;
  },
});
console.log(await result.text);
