# Refuses a SandboxClaim that brings agentbox annotations of its own. A warm pod would show them without
# obeying them, and one that is started for the claim would get more than its template allows.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: agentbox-claims
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [extensions.agents.x-k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [sandboxclaims]
  validations:
    - expression: >-
        !object.?spec.?additionalPodMetadata.?annotations.orValue({}).exists(key, key.lowerAscii().contains('agentbox'))
      message: a claim cannot set agentbox's policy; put the annotation in a SandboxTemplate
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: agentbox-claims
spec:
  policyName: agentbox-claims
  validationActions: [Deny]
