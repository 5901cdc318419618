    # A pod can mount only its own namespace's ConfigMap. So that the label is enough, it carries the
    # node's added CAs in an annotation, and the whole bundle replaces them where it has been applied.
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          object.spec.?volumes.orValue([]).exists(it, it.name == "firsthop-ca") ? [] :
          (has(object.metadata.annotations) ? [] : [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}]) +
          (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}]) + [
            JSONPatch{op: "add", path: "/metadata/annotations/firsthop~1ca", value: @AUTHORITIES@},
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {"name": dyn("firsthop-ca"), "projected": dyn({"sources": [
              dyn({"downwardAPI": {"items": [{
                "path": dyn("ca-bundle.crt"), "fieldRef": dyn({"fieldPath": "metadata.annotations['firsthop/ca']"})
              }]}}),
              dyn({"configMap": {"name": dyn("firsthop-ca"), "optional": dyn(true)}})
            ]})}}
          ]
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          variables.containers.transformList(i, c,
            !c.?volumeMounts.orValue([]).exists(it, it.mountPath == "/etc/firsthop-ca"),
            JSONPatch{
              op: "add", path: variables.paths[i] + "/volumeMounts",
              value: c.?volumeMounts.orValue([]) + [{"name": "firsthop-ca", "mountPath": "/etc/firsthop-ca"}]
            })
