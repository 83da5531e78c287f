import { Runner, Usage } from '@openai/agents'
import { Manifest, SandboxAgent, shell } from '@openai/agents/sandbox'
import { E2BSandboxClient } from '@openai/agents-extensions/sandbox/e2b'

const manifest = new Manifest({ entries: { 'task.txt': { type: 'file', content: 'six times seven\n' } } })

await step('an agent works in a sandbox', async () => {
  // The model asks for one command, and then repeats what that printed.
  const model = {
    async getResponse({ input }) {
      const result = Array.isArray(input) && input.find((item) => item.type === 'function_call_result')
      const item = result
        ? { type: 'message', role: 'assistant', status: 'completed', content: [{ type: 'output_text', text: JSON.stringify(result.output) }] }
        : { type: 'function_call', callId: 'one', name: 'exec_command', arguments: JSON.stringify({ cmd: 'echo $(cat task.txt) is $((6 * 7))' }) }
      return { usage: new Usage(), output: [item] }
    },
  }
  const agent = new SandboxAgent({ name: 'worker', model, defaultManifest: manifest, capabilities: [shell()] })
  const result = await new Runner({ tracingDisabled: true }).run(agent, 'Do the task.', { sandbox: { client: new E2BSandboxClient(patient) } })
  match(result.finalOutput, /six times seven is 42/)
  deepEqual(await listed(), [])
})

await step('its session pauses, resumes and goes back to a snapshot', async () => {
  const client = new E2BSandboxClient({ ...patient, timeout: 1800, pauseOnExit: true, workspacePersistence: 'snapshot' })
  const first = await client.create(manifest)
  await first.execCommand({ cmd: 'echo first > answer.txt' })
  await first.close()
  deepEqual(await listed({ state: ['paused'] }), [first.state.sandboxId])
  const session = await client.resume(await client.deserializeSessionState(await client.serializeSessionState(first.state)))
  equal(session.state.sandboxId, first.state.sandboxId)
  const saved = await session.persistWorkspace()
  await session.execCommand({ cmd: 'echo second > answer.txt' })
  await session.hydrateWorkspace(saved)
  match(await session.execCommand({ cmd: 'cat answer.txt' }), /first/)
  await session.delete()
  deepEqual(await listed(), [])
})
