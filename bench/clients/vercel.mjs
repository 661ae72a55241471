// The Vercel AI SDK's tool round trip, whole and streamed. It prints each final answer.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => (city === "Oslo" ? "sunny" : "unknown"),
});
const request = {
  model: openai("scripted"),
  tools: { weather },
  stopWhen: stepCountIs(2),
  prompt: "What is the weather in Oslo?",
};

console.log((await generateText(request)).text);
console.log(await streamText(request).text);
