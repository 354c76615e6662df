// Runs one task of tasks.mjs in Node, for consumers.py. The request is on standard input.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { tasksOf } from "./tasks.mjs";

const { packages, parent, name, options, count, task, given } = JSON.parse(readFileSync(0, "utf8"));
const library = createRequire(`${packages}/`)("@huggingface/transformers");
Object.assign(library.env, { localModelPath: parent, allowRemoteModels: false });
const { run } = await tasksOf(library)[task](name, options);
console.log(JSON.stringify(await run(given, count)));
