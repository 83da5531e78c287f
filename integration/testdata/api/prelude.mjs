// This comes before each of the other scripts. E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY name the service.
import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import * as e2b from 'e2b'

const { Sandbox, Volume } = e2b
const { equal, deepEqual, match, ok, rejects } = assert
const env = process.env
// Emulation on a busy machine is slow.
const patient = { requestTimeoutMs: 240_000 }
const create = (template, options) => Sandbox.create(template, { ...patient, timeoutMs: 1800_000, ...options })
const sh = async (sandbox, script, options) => (await sandbox.commands.run(script, { timeoutMs: 240_000, ...options })).stdout.trim()
const agentbox = (...args) => execFileSync('agentbox', args, { encoding: 'utf8' })
const listed = async (query) => (await Sandbox.list({ query }).nextItems()).map((s) => s.sandboxId)

async function until(condition) {
  for (const deadline = Date.now() + 120_000; !(await condition()); await new Promise((r) => setTimeout(r, 100))) {
    ok(Date.now() < deadline, `never true: ${condition}`)
  }
}

// step goes on after a failure, so that one run shows them all.
async function step(name, work) {
  try {
    await work()
  } catch (error) {
    console.error(`FAILED: ${name}:`, String(error.stack).split('\n').filter((line) => !line.includes('node:internal')).slice(0, 14).join('\n'))
    process.exitCode = 1
  }
}
