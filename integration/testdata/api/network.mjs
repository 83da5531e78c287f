// The template's profile allows PROFILE, and two ports of the host's loopback: the service's own, and NEIGHBOUR.
const { PROFILE, ASKED, OTHER, OTHER_ADDRESS, NEIGHBOUR } = env
const reached = (sandbox) => sh(sandbox, `for to in ${PROFILE} ${ASKED} ${OTHER}; do if wget -qO /dev/null $to; then echo $to; fi; done | xargs`)
const box = await create('open', { network: { allowOut: [ASKED] } })

await step('allowOut adds to the profile', async () => equal(await reached(box), `${PROFILE} ${ASKED}`))

await step('the service is closed to a guest, even where its profile allows the port', async () => {
  equal(await sh(box, `wget -qO- localhost:${NEIGHBOUR}`), 'neighbour')
  const answer = await sh(box, `wget -qO- localhost:${new URL(env.E2B_API_URL).port}/snapshots 2>&1 || true`)
  ok(/reset|refused|error getting response/.test(answer) && !answer.includes('401'), answer)
})

await step('denying all traffic leaves only allowOut', async () => {
  await box.updateNetwork({ allowOut: [OTHER], denyOut: [e2b.ALL_TRAFFIC] })
  equal(await reached(box), OTHER)
  deepEqual((await box.getInfo()).network.allowOut, [OTHER])
})

await step('an allowed address outweighs a denied range, which outweighs the profile', async () => {
  await box.updateNetwork({ allowOut: [OTHER, OTHER_ADDRESS], denyOut: ['203.0.113.0/24'] })
  equal(await reached(box), OTHER)
})

await step('the host\'s limits hold, and a refusal changes nothing', async () => {
  await rejects(box.updateNetwork({ allowOut: ['beyond.example'] }), /beyond this host's limits.egress/)
  await rejects(box.updateNetwork({ allowOut: ['10.99.0.0/24'] }), /private/)
  await rejects(create('open', { network: { allowOut: [e2b.ALL_TRAFFIC] } }), /beyond this host's limits.egress/)
  equal(await reached(box), OTHER)
})

await step('with no rules the profile applies again', async () => {
  await box.updateNetwork({})
  equal(await reached(box), PROFILE)
  await box.updateNetwork({ allowInternetAccess: false })
  equal(await reached(box), '')
})

await step('a command has the placeholder of the profile\'s secret', async () => match(await sh(box, 'echo $TOKEN'), /^agentbox/))
await box.kill()
