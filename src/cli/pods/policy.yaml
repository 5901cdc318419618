apiVersion: admissionregistration.k8s.io/@VERSION@
kind: MutatingAdmissionPolicy
metadata:
  name: firsthop
spec:
  failurePolicy: Fail
  # It runs again after any webhook that has added a sidecar.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # The kubelet runs a static pod from its file, whatever the API holds.
    - name: not-static
      expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
  variables:
    - name: env
      expression: |-
        [
@ENV@
        ]
    - name: containers
      expression: |-
        object.spec.containers + object.spec.?initContainers.orValue([])
    - name: paths
      expression: |-
        object.spec.containers.transformList(i, c, "/spec/containers/" + string(i)) +
        object.spec.?initContainers.orValue([]).transformList(i, c, "/spec/initContainers/" + string(i))
    - name: names
      expression: |-
        variables.containers.map(c, c.?env.orValue([]).map(own, own.name))
  mutations:
    # A container that sets a variable, in either case, keeps it.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.containers.transformList(i, c, !has(c.envFrom), JSONPatch{
            op: "add", path: variables.paths[i] + "/env",
            value: variables.env.filter(it, !variables.names[i].exists(own, own.lowerAscii() == it.name.lowerAscii()))
              + c.?env.orValue([])
          })
    # `env` would beat a container's own `envFrom`, which no policy can see into. Such a container
    # gets its namespace's ConfigMap instead, as the first of its sources and so the weakest.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.containers.transformList(i, c,
            has(c.envFrom) && !c.envFrom.exists(it, it.?configMapRef.name.orValue("") == "firsthop-env"),
            JSONPatch{
              op: "add", path: variables.paths[i] + "/envFrom/0",
              value: {"configMapRef": {"name": dyn("firsthop-env"), "optional": dyn(true)}}
            })
    # Where its `env` has a variable in one case only, the ConfigMap must not supply the other.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.containers.transformList(i, c, has(c.envFrom) && has(c.env), JSONPatch{
            op: "add", path: variables.paths[i] + "/env",
            value: c.env + variables.env.filter(it, !(it.name in variables.names[i]))
              .map(it, [it.name] + variables.names[i].filter(own, own.lowerAscii() == it.name.lowerAscii()))
              .map(pair, size(pair) > 1, {"name": string(pair[0]), "value": "$(" + string(pair[1]) + ")"})
          })
@CA@---
apiVersion: admissionregistration.k8s.io/@VERSION@
kind: MutatingAdmissionPolicyBinding
metadata:
  name: firsthop
spec:
  policyName: firsthop
  matchResources:
    namespaceSelector:
      matchLabels: {firsthop/proxy: enabled}
    objectSelector:
      matchExpressions:
        - {key: firsthop/proxy, operator: NotIn, values: [disabled]}
