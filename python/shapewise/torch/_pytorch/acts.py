"""The list of the tracer's acts: each of Dynamo's handlers, by how it learns about real objects.

A handler is a class of variable, an opcode, a way to wrap an input, a builtin, a tensor's method,
or a special function of PyTorch's. A trace that reaches one that is neither guarded nor recorded is
not stored. To move a name up, read the handler, have `observers.py` record whatever it asks without
a guard, and add a case to the seeded test.
"""

import re
from types import CodeType

# These ask a real object only what a guard, a setting or the object's class answers as well.
GUARDED = """
    AcceleratorDeviceIndexVariable AssociativeScanHigherOrderVariable AttributeErrorVariable
    AutoFunctionalizeHigherOrderVariable AutogradFunctionApplyVariable BaseHOPVariable
    BaseListIteratorVariable BaseListVariable BaseTorchVariable BoolBuiltinVariable
    BoolConstantVariable BoundBuiltinMethodVariable BuiltinVariable ByteArrayBuiltinVariable
    ByteArrayIteratorVariable ByteArrayVariable BytesBuiltinVariable BytesConstantVariable
    CUDADeviceVariable CallTorchbindHigherOrderVariable CatchWarningsCtxManagerVariable CellVariable
    ChainVariable CheckpointHigherOrderVariable ClassAttrClassMethodVariable
    ClassMethodDescriptorVariable ClassMethodVariable CollectiveFunctionRewriteVariable
    ComplexBuiltinVariable ComplexConstantVariable ComputedLazyConstantVariable
    CondHigherOrderVariable ConstantLikeVariable ConstantVariable ContextWrappedFunctionMixin
    ContextWrappingVariable ContextlibContextManagerLocalGeneratorObjectVariable
    CountIteratorVariable CudaStreamVariable CurrentDeviceContextVariable CurrentDeviceVariable
    CustomFunctionHigherOrderOperatorVariable DataPtrVariable DebuggingVariable
    DelayGraphBreakVariable DeletedVariable DequeIteratorVariable DequeReverseIteratorVariable
    DequeVariable DescriptorVariable DictBuiltinVariable DictItemsIterator DictItemsVariable
    DictIterator DictKeysIterator DictKeysVariable DictValuesIterator DictValuesVariable
    DictViewIterator DictViewVariable DisabledSavedTensorsHooksVariable DispatchKeySetVariable
    DistributedVariable DualLevelContextManager DynamoBypassingWrapperHigherOrderVariable
    EllipsisConstantVariable EventVariable ExceptionVariable
    ExecutorchCallDelegateHigherOrderVariable ExportTracepointHigherOrderVariable
    FakeItemVariable FilterVariable
    FlexAttentionBackwardHighOrderVariable FlexAttentionHigherOrderVariable
    FlexGemmHigherOrderVariable FloatBuiltinVariable FloatConstantVariable FrameVariable
    FrozenSetBuiltinVariable FuncTorchInterpreterVariable
    FunctionDecoratedByContextlibContextManagerVariable FunctionalCallVariable
    FunctoolsPartialVariable FunctorchHigherOrderVariable FxTracebackAnnotateVariable
    GenericDeviceVariable GradIncrementNestingCtxManagerVariable
    GradInplaceRequiresGradCtxManagerVariable GradModeVariable HintsWrapperHigherOrderVariable
    IgnoredFunctionVariable InferenceModeVariable InlineAsmElementwiseHigherOrderVariable
    InspectSignatureVariable IntBuiltinVariable IntConstantVariable
    IterBuiltinVariable IteratorVariable ItertoolsVariable
    JvpIncrementNestingCtxManagerVariable LambdaVariable LazyConstantVariable LazyVariableTracker
    ListBuiltinVariable ListIteratorVariable ListReverseIteratorVariable ListVariable
    LocalGeneratorFunctionVariable LocalGeneratorObjectVariable LocalMapWrappedHigherOrderVariable
    MapHigherOrderVariable MapVariable MethodDescriptorVariable MethodWrapperVariable
    NameErrorVariable NamedTupleVariable NestedUserFunctionVariable NewGlobalVariable
    NoneConstantVariable NullVariable NumpyDTypeVariable NumpyNdarrayVariable
    OrderedDictItemsIterator OrderedSetClassVariable OutDtypeHigherOrderVariable
    PreserveVersionContextVariable PrintHigherOrderVariable ProfilerContextVariable
    ProfilerRecordFunctionContextVariable PyTreeGetNodeTypeFunctionVariable
    PyTreeTreeIsLeafFunctionVariable RangeIteratorVariable RangeVariable RemovableHandleVariable
    ReparametrizeModuleCallVariable RepararametrizeModuleContextVariable RepeatIteratorVariable
    RunWithRNGStateHigherOrderVariable SDPAKernelVariable SDPAParamsVariable ScanHigherOrderVariable
    SetAttrBuiltinVariable SetBuiltinVariable SetFwdGradEnabledContextManager SetIterator
    SizeVariable SliceVariable SparseTensorCreationSkipVariable StaticMethodVariable
    StopIterationVariable StrBuiltinVariable StrConstantVariable StreamContextVariable
    StreamVariable StrictModeHigherOrderVariable StructSequenceVariable SwitchHigherOrderVariable
    SymNodeVariable SysFunctionVariable TemporarilyPopInterpreterStackCtxManagerVariable
    TorchCtxManagerClassVariable TorchFunctionDisableVariable TorchFunctionModeStackVariable
    TorchHigherOrderOperatorVariable TraceWrappedHigherOrderOperatorVariable
    TupleBuiltinVariable TupleGetterVariable TupleIteratorVariable
    TupleVariable TypeVariable TypingVariable UnknownVariable UnspecializedPythonVariable
    VariableTracker VmapIncrementNestingCtxManagerVariable WeakRefVariable
    WhileLoopHigherOrderVariable WhileLoopStackOutputHigherOrderVariable WithEnterFunctionVariable
    WithExitFunctionVariable WrapHigherOrderVariable WrapOperatorHigherOrderVariable
    WrapWithAutocastHigherOrderVariable WrapWithSetGradEnabledHigherOrderVariable
    WrappedMethodDescriptorVariable WrappedNestedUserFunctionVariable WrappedSkipFunctionVariable
    WrappedUserFunctionVariable WrappedUserMethodVariable WrapperDescriptorVariable
    XPUDeviceVariable XpuStreamVariable ZipLongestVariable ZipVariable _KwargAttrExceptionVariable
    _WrappedSkipFunctionMethodDescriptorCommonVariable

    BEFORE_WITH BINARY_OP BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE
    BUILD_STRING BUILD_TUPLE CACHE CALL CALL_FUNCTION CALL_FUNCTION_EX CALL_INTRINSIC_1
    CALL_INTRINSIC_2 CALL_KW CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
    COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_SUBSCR DICT_MERGE
    END_FOR END_SEND FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_ITER GET_LEN
    GET_YIELD_FROM_ITER IS_OP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR
    LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST
    LOAD_FAST_AND_CLEAR LOAD_FAST_CHECK LOAD_SMALL_INT LOAD_SPECIAL MAKE_CELL MAKE_FUNCTION MAP_ADD
    MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE NOP POP_EXCEPT POP_ITER POP_TOP PRECALL
    PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE
    SEND SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STOPITERATION_ERROR STORE_ATTR STORE_DEREF
    STORE_FAST STORE_GLOBAL STORE_SUBSCR SWAP TO_BOOL UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START
    YIELD_VALUE

    wrap_bytearray wrap_itertools_count wrap_jit_function wrap_list_reverseiterator wrap_listlike
    wrap_literal wrap_mapping_proxy wrap_polyfilled_function wrap_range_iterator wrap_regex_pattern
    wrap_removable_handle wrap_slice_range wrap_symfloat wrap_symint wrap_tuple_iterator
    wrap_unspecialized_primitive wrap_weakref

    call_abs call_add call_and_ call_bin call_callable call_cast call_classmethod call_contains
    call_deepcopy call_delattr call_delitem call_divmod call_eval call_filter call_floordiv
    call_function call_getitem call_hex call_iadd call_iand call_ifloordiv call_ilshift call_imatmul
    call_imod call_imul call_index call_invert call_ior call_ipow call_irshift call_isub
    call_itruediv call_ixor call_len call_length_hint call_lshift call_map call_matmul
    call_method call_mod call_mul call_neg call_next call_not_ call_oct call_or_ call_pos call_pow
    call_range call_repr call_reversed call_round call_rshift call_setitem call_slice call_sorted
    call_staticmethod call_sub call_super call_truediv call_type call_xor call_zip

    method___abs__ method___contains__ method___float__ method___getitem__ method___index__
    method___int__ method___invert__ method___iter__ method___len__ method___neg__ method___pos__
    method___setitem__ method_add_ method_addcdiv_ method_addcmul_ method_attr_H method_attr_T
    method_attr__version method_attr_data method_attr_device method_attr_dtype method_attr_grad
    method_attr_imag method_attr_is_cuda method_attr_is_nested method_attr_is_quantized
    method_attr_is_sparse method_attr_layout method_attr_mH method_attr_mT method_attr_ndim
    method_attr_requires_grad method_attr_retain_grad method_attr_shape method_detach_ method_dim
    method_element_size method_get_device method_is_complex method_is_contiguous
    method_is_floating_point method_is_inference method_is_pinned method_item method_new
    method_new_tensor method_numel method_numpy method_random_ method_record_stream
    method_register_hook method_register_post_accumulate_grad_hook method_requires_grad_
    method_resize_ method_resize_as_ method_share_memory_ method_size method_sparse_resize_
    method_sparse_resize_and_clear_ method_stride method_tolist method_type method_uniform_
    method_wait

    as_python_device check_impl exchange_device_helper guard_scalar handle_accumulate_grad_
    handle_addcdiv handle_are_deterministic_algorithms_enabled handle_assert handle_ceil
    handle_check handle_check_tensor_all handle_check_with handle_cudnn_is_acceptable
    handle_current_stream
    handle_device_interface_stream handle_dispatch_key_set_functions handle_elementwise_dtypes
    handle_enter_dual_level handle_enter_inference_mode handle_exchange_device
    handle_exit_dual_level handle_exit_inference_mode handle_floor handle_fma
    handle_foreach_pow_scalar handle_from_numpy handle_full handle_functorch_peek_interpreter_stack
    handle_functorch_pyfunctorch_coerce_cinterpreter handle_gcd
    handle_get_current_dispatch_mode_stack handle_get_default_nowrap_functions
    handle_get_device_module handle_get_stack_at handle_grad_decrement_nesting
    handle_grad_increment_nesting handle_group_tensors_by_device_and_dtype handle_guard_or_false
    handle_guard_or_true handle_guard_size_oblivious handle_handle_torch_function
    handle_has_free_unbacked_symbols handle_has_static_value handle_has_torch_function
    handle_infer_size handle_inplace_foreach_lerp_scalar handle_is_cow_tensor handle_is_fake_tensor
    handle_is_floating_point handle_is_grad_enabled handle_is_inference_mode_enabled
    handle_is_torch_function_all_disabled handle_is_torch_function_enabled
    handle_is_torch_function_mode_enabled handle_jit_annotate handle_jvp_decrement_nesting
    handle_jvp_increment_nesting handle_lcm handle_len_torch_function handle_math_2
    handle_maybe_exchange_device handle_nested_tensor handle_ntuple handle_numel handle_one_hot
    handle_override_optimization_hint handle_pop_torch_function handle_push_torch_function
    handle_radians handle_sdpa_params handle_set_autocast_cache_enabled handle_set_autocast_dtype
    handle_set_autocast_enabled handle_set_inplace_requires_grad_allowed
    handle_set_tensor_requires_grad handle_skip_one_hop_torch_function handle_statically_known_false
    handle_statically_known_true handle_sumprod handle_sym_and handle_sym_or handle_sym_size
    handle_sym_stride handle_synchronize handle_tensor_size_rewrites handle_tensor_split
    handle_torch_compile handle_torch_tensor handle_tracing_state_functions handle_trunc
    handle_unsafe_set_version_counter handle_use_deterministic_algorithms register
"""

# The same in 2.14 and 2.15, which have these in place of some of the above.
GUARDED_BEFORE_2_16 = """
    BaseBuiltinVariable CommonListMethodsVariable ObjectVariable
    call_bool call_bytes call_float call_frozenset call_int call_set call_str call_tuple
"""

# These ask more. `observers.py` records the question, and it is asked again before a frame is used.
RECORDED = """
    AutocastModeVariable AutogradFunctionContextVariable AutogradFunctionVariable BaseSetVariable
    BaseUserFunctionVariable CallMethodVariable CollectionsNamedTupleFunction ComptimeVariable
    ConstDictVariable ContextVarVariable CudagraphOverrideVariable CustomClassObjectVariable
    CustomClassVariable DefaultDictVariable DictKeySetVariable DunderDictVariable
    DynamoConfigPatchVariable ErrorOnGraphBreakVariable FSDPManagedNNModuleVariable FakeIdVariable
    FrameSummaryVariable FrozenDataClassVariable FrozensetVariable FunctionWrapperVariable
    GenericContextWrappingVariable GetAttrBuiltinVariable GetAttrVariable GetSetDescriptorVariable
    HasAttrBuiltinVariable InspectVariable InvokeSubgraphHigherOrderVariable LoggingLoggerVariable
    LruCacheWrapperVariable MappingProxyVariable MemberDescriptorVariable MutableMappingVariable
    NNModuleHooksDictVariable NullContextVariable NumpyVariable OptimizerCapturableVariable
    OptimizerVariable OrderedDictVariable OrderedSetVariable PolyfilledFunctionVariable
    PropertyVariable PythonModuleVariable RecordFunctionVariable SetVariable SimpleNamespaceVariable
    SkipFunctionVariable StringFormatVariable SuperVariable TensorSubclassVariable TensorVariable
    TensorWithTFOverrideVariable TorchFunctionModeVariable TorchInGraphFunctionVariable
    TracebackVariable TreeMapOnlyFunctionVariable TritonKernelVariable
    UnspecializedBuiltinNNModuleVariable UnspecializedNNModuleVariable UntypedStorageVariable
    UserDefinedClassVariable UserDefinedComplexVariable UserDefinedConstantVariable
    UserDefinedDefaultDictVariable UserDefinedDequeVariable UserDefinedDictVariable
    UserDefinedExceptionClassVariable UserDefinedExceptionObjectVariable UserDefinedFloatVariable
    UserDefinedFrozensetVariable UserDefinedIntVariable UserDefinedListVariable
    UserDefinedObjectVariable UserDefinedOrderedDictVariable UserDefinedSetVariable
    UserDefinedStrVariable UserDefinedTupleVariable UserDefinedVariable UserFunctionVariable
    UserMethodVariable WorldMetaClassVariable WrapperUserFunctionVariable WrapperUserMethodVariable

    IMPORT_FROM IMPORT_NAME LOAD_ATTR LOAD_ATTR_SUPER LOAD_GLOBAL LOAD_METHOD LOAD_METHOD_SUPER
    LOAD_SUPER_ATTR

    wrap_module wrap_numpy_ndarray wrap_tensor wrap_user_defined

    call_dir call_format call_hash call_id call_isinstance call_issubclass call_locals call_vars

    method_as_subclass method_attr_grad_fn method_const_data_ptr method_data_ptr method_set_
    method_storage_offset method_untyped_storage

    handle_constant_processgroup_functions handle_functorch_autograd_grad handle_is_tensor
    handle_wrap_triton
"""

# These ask what cannot be asked again. Each key completes a sentence about the traced function.
REFUSED = {
    "draws from Python's random generator": "RandomClassVariable RandomVariable",
    "has the bytecode of Python 3.10": """
        BUILD_LIST_UNPACK BUILD_MAP_UNPACK BUILD_TUPLE_UNPACK CALL_FUNCTION_KW CALL_METHOD DUP_TOP
        DUP_TOP_TWO GEN_START JUMP_IF_NOT_EXC_MATCH POP_BLOCK ROT_FOUR ROT_THREE ROT_TWO
        SETUP_EXCEPT SETUP_FINALLY SETUP_LOOP SETUP_WITH YIELD_FROM
    """,
    "defines a class": "call___build_class__",
    "takes a jagged tensor of TorchRec": "KeyedJaggedTensorVariable",
    "has a module as a constant": "NNModuleVariable SourcelessGraphModuleVariable",
    "gives a Triton kernel a tensor descriptor or an allocator": """
        TritonSetAllocatorVariable TMADescriptorExperimentalVariable TMADescriptorStableVariable
        CreateTMADescriptorExperimentalVariable CreateTMADescriptorStableVariable
    """,
    "uses compiled autograd": "AutogradEngineVariable BackwardHookVariable handle_backward_hook",
    "reads the autograd graph of its inputs": "handle_autograd_grad method_backward",
    "uses a pool of CUDA memory": "CUDAMemPoolVariable CUDAMemPoolContextVariable",
    "compiles in the size of an example": """
        handle_guarding_hint_or_throw handle_optimization_hint IntWrapperVariable
    """,
    "counts how deep it is in autocast": """
        handle_autocast_decrement_nesting handle_autocast_increment_nesting
    """,
    "sets FSDP's training state": "FSDPParamGroupUseTrainingStateVariable",
    "makes a parameter": "handle_parameter",
    "sets the default device": "handle_set_default_device",
}

_HANDLER = re.compile(
    r"\w*Translator\w*\.([A-Z][A-Z_0-9]+)"
    r"|VariableBuilder\.(wrap_\w+)"
    r"|BuiltinVariable\.(call_\w+)"
    r"|TensorVariable\.(method_\w+)"
    r"|TorchInGraphFunctionVariable\._get_handlers\.<locals>\.(?!__)(\w+)"
)
_LISTED = {*GUARDED.split(), *GUARDED_BEFORE_2_16.split(), *RECORDED.split()}
_REASONS = {name: reason for reason, names in REFUSED.items() for name in names.split()}


def handler_in(code: CodeType) -> str | None:
    """The name under which the list has a function of Dynamo's, if that is a handler."""
    found = _HANDLER.fullmatch(code.co_qualname)
    return found and found[found.lastindex or 0]


def is_classed(handler: str) -> bool:
    return handler in _LISTED or handler in _REASONS


def objection_to(handler: str) -> str | None:
    """What a traced function does if it reaches the handler, unless its frame may be stored."""
    if handler in _LISTED:
        return None
    return _REASONS.get(handler, f"needs the tracer's {handler}, which Shapewise has not checked")
