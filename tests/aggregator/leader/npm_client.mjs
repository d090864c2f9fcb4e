// Sends vectors with the npm package @divviup/dap. Its one argument is JSON.
import { Task } from "@divviup/dap";

const { task: parameters, vectors, time } = JSON.parse(process.argv[1]);
const task = new Task({ type: "sumVec", bits: 1, timePrecisionSeconds: 86400, ...parameters });
for (const vector of vectors) {
  await task.sendMeasurement(vector, { timestamp: new Date(time) });
}
